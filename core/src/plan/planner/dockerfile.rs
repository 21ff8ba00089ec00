//! Expanding a `dockerfile` step into a node for each instruction, base image and download.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_fetchers::{
    ContextRules, Declared, Dockerignore, GitSource, ImageSource, PathPattern, PathSource,
    Reference, Rules, Shape, UrlSource,
};

use super::{Draft, Planner, Values};
use crate::dockerfile::action::{Action, Origin};
use crate::dockerfile::instruction::Kind;
use crate::dockerfile::state::{State, download_name};
use crate::dockerfile::words::UNKNOWN;
use crate::dockerfile::{Arguments, Dockerfile};
use crate::error::{Diagnostic, Result, TextFile};
use crate::host::network::is_proxy_variable;
use crate::plan::instruction::{Chain, DOCKERIGNORE, Part, Reading};
use crate::plan::scope::Scope;
use crate::plan::source::{self, Content, Pinned};
use crate::plan::view::View;
use crate::plan::{NodeId, Step, StepKind, Work};
use crate::recipe::image::DockerfileSpec;
use crate::recipe::source::IMAGE_FORMS;
use crate::recipe::step::{Passed, StepSpec};
use crate::recipe::value::Text;

/// A stage whose nodes have been made.
#[derive(Clone)]
struct Expanded<'a> {
    chain: Arc<Chain>,
    /// The variables of the base image are not known yet, and are missing from this.
    state: State<'a>,
    /// The stage's last node. An empty `FROM scratch` has none.
    tip: Option<NodeId>,
}

/// A build context that is a folder of the user's.
struct ContextFolder {
    path: PathBuf,
    ignore: Dockerignore,
    node: Option<NodeId>,
    /// The patterns that instructions read from it. It is `None` if one cannot be known in advance.
    wanted: Option<Vec<PathPattern>>,
}

enum BuildContext {
    Folder(ContextFolder),
    /// A source or step, a folder in it, and the text of `Dockerfile.dockerignore` if there is one.
    Tree(String, String, Option<String>),
}

struct Expander<'a, 'p, 's> {
    planner: &'a mut Planner<'p>,
    scope: &'a mut Scope<'s>,
    name: &'a Text,
    spec: &'a StepSpec,
    own: &'a DockerfileSpec,
    values: &'a Values,
    file: &'a Dockerfile,
    arguments: &'a Arc<Arguments>,
    context: BuildContext,
    stages: HashMap<usize, Expanded<'a>>,
    unused_bases: Vec<&'a Text>,
}

impl Planner<'_> {
    /// Adds the Dockerfile's nodes and gives the last, unless only sources are planned.
    pub(super) fn expand_dockerfile(
        &mut self,
        scope: &mut Scope,
        name: &Text,
        mut spec: StepSpec,
        own: &DockerfileSpec,
        values: &Values,
    ) -> Result<Option<NodeId>> {
        let path = self.host.locate(&own.file.text, &self.recipe.folder);
        if !path.is_file() {
            let remedy =
                "name a file of the project; a Dockerfile is read before any source is fetched";
            return Err(own
                .file
                .diagnostic(format!("there is no file {}", path.display()), remedy));
        }
        let text = Arc::new(TextFile::read(&path.components().collect::<PathBuf>())?);
        let in_file = |diagnostic: Diagnostic| diagnostic.within(&text);
        let file = Dockerfile::parse(&text.text).map_err(in_file)?;

        let of_recipe = own
            .args
            .iter()
            .map(|(name, value)| (name.text.clone(), value.text.clone(), Some(name)));
        let of_call =
            self.entry.build_args.iter().map(|(name, value)| (name.clone(), value.clone(), None));
        let (mut given, mut values) = (BTreeMap::new(), values.clone());
        for (name, value, written) in of_recipe.chain(of_call) {
            if file.declared().any(|declared| declared == name) {
                values.params.extend(written.is_none().then(|| (name.clone(), value.clone())));
                given.insert(name, value);
            } else if is_proxy_variable(&name) {
                spec.pass_env.push(Passed { name, value: Some(value) });
            } else {
                let diagnostic = Diagnostic::unknown("ARG", &name, file.declared());
                return Err(Diagnostic {
                    span: written.map(|name| name.span.clone()),
                    ..diagnostic
                });
            }
        }
        let arguments = &Arc::new(file.arguments(given).map_err(in_file)?);
        let last = match &own.stage {
            None => file.stages.len() - 1,
            Some(stage) => file.stage_named(&stage.text, usize::MAX).ok_or_else(|| {
                let names = file.stages.iter().filter_map(|stage| stage.name.as_deref());
                Diagnostic::unknown("stage", &stage.text, names).at(&stage.span)
            })?,
        };
        let context = self.build_context(name, own, &path)?;
        let (spec, values, file, stages) = (&spec, &values, &file, HashMap::new());
        let mut expander = Expander {
            planner: self,
            scope,
            name,
            spec,
            own,
            values,
            file,
            arguments,
            context,
            stages,
            unused_bases: own.bases.iter().map(|(base, _)| base).collect(),
        };
        let tip = expander.stage(last, true).map_err(in_file)?.tip;
        let Expander { context, unused_bases, .. } = expander;
        let unused = |base: &Text| {
            format!(
                "nothing that `{}` builds is named {}, so its stand-in is not used",
                name.text, base.text
            )
        };
        let warnings: Vec<_> = unused_bases.into_iter().map(unused).collect();
        self.warnings.extend(warnings);
        if let BuildContext::Folder(ContextFolder { path, ignore, node: Some(node), wanted }) =
            context
            && let Work::Path(source) = &mut self.plan.nodes[node].work
        {
            source.rules = Rules::Docker(ContextRules::new(&path, ignore, wanted));
        }
        Ok(tip)
    }

    fn build_context(
        &self,
        name: &Text,
        own: &DockerfileSpec,
        dockerfile: &Path,
    ) -> Result<BuildContext> {
        let own_ignore = dockerfile.with_added_extension(&DOCKERIGNORE[1..]);
        if let Some((tree, inside)) =
            own.context_tree().filter(|(tree, _)| self.recipe.is_other(&tree.text, name))
        {
            let ignore = own_ignore.is_file().then(|| TextFile::read(&own_ignore)).transpose()?;
            return Ok(BuildContext::Tree(tree.text, inside.into(), ignore.map(|file| file.text)));
        }
        let written = own.context.as_ref().unwrap_or(&own.file);
        let path = match &own.context {
            Some(context) => self.host.locate(&context.text, &self.recipe.folder),
            None => dockerfile.parent().unwrap_or(dockerfile).to_owned(),
        };
        let path = path.canonicalize().ok().filter(|path| path.is_dir()).ok_or_else(|| {
            written.diagnostic(
                format!("the context {} is not a folder", path.display()),
                "name a folder, or a source",
            )
        })?;
        let files = [own_ignore, path.join(DOCKERIGNORE)];
        let mut ignore = Dockerignore::default();
        if let Some(file) = files.iter().find(|file| file.is_file()) {
            ignore = Dockerignore::parse(&TextFile::read(file)?.text).map_err(|why| {
                Diagnostic::new(format!("{}: {why}", file.display()), "correct it")
            })?;
        }
        Ok(BuildContext::Folder(ContextFolder {
            path,
            ignore,
            node: None,
            wanted: Some(Vec::new()),
        }))
    }
}

impl<'a> Expander<'a, '_, '_> {
    /// Adds a stage's nodes. The last stage ends in a node with the step's name and the image's config.
    fn stage(&mut self, position: usize, is_last: bool) -> Result<Expanded<'a>> {
        if let Some(known) = self.stages.get(&position) {
            return Ok(known.clone());
        }
        let stage = &self.file.stages[position];
        let Expanded { chain, mut state, mut tip } = self.base(position)?;
        let mut chain = Chain::clone(&chain);
        let first = chain.instructions.len();
        chain.instructions.extend(stage.instructions.iter().cloned());
        let (chain, mut is_closed) = (Arc::new(chain), false);
        for (ordinal, instruction) in stage.instructions.iter().enumerate() {
            let Some(action) = state.apply(instruction)? else { continue };
            let locate = |diagnostic| instruction.locate(diagnostic);
            let mut origins = BTreeMap::new();
            for (origin, pattern) in action.reads() {
                let reading = self.reading(origin, &pattern, position).map_err(locate)?;
                origins.extend(reading.map(|reading| (origin.clone(), reading)));
            }
            let is_run = matches!(action, Action::Run(_));
            is_closed = is_last
                && ordinal + 1 == stage.instructions.len()
                && matches!(action, Action::Configure(_));
            let name = (!is_closed).then(|| instruction.line.to_string());
            let part = Part {
                chain: chain.clone(),
                len: first + ordinal + 1,
                closes: false,
                is_last: is_closed,
                origins,
                is_run,
            };
            let twins = stage.instructions[..ordinal]
                .iter()
                .filter(|above| above.digest() == instruction.digest());
            let own = format!("{position}.{:.8}.{}", instruction.digest(), twins.count());
            tip =
                self.add_part(part, tip, name, if is_closed { position.to_string() } else { own })?;
        }
        if (is_last && !is_closed) || tip.is_none() {
            let (len, origins) = (chain.instructions.len(), BTreeMap::new());
            let part =
                Part { chain: chain.clone(), len, closes: true, is_last, origins, is_run: false };
            let name = (!is_last).then(|| stage.instructions[0].line.to_string());
            tip = self.add_part(part, tip, name, position.to_string())?;
        }
        Ok(self.stages.entry(position).or_insert(Expanded { chain, state, tip }).clone())
    }

    fn base(&mut self, position: usize) -> Result<Expanded<'a>> {
        let stage = &self.file.stages[position];
        let (name, from) = (self.arguments.base_of(stage)?, &stage.instructions[0]);
        if let Some(earlier) = self.file.stage_named(&name, position) {
            return self.stage(earlier, false);
        }
        let is_scratch = name == "scratch";
        let tip = if is_scratch {
            None
        } else {
            self.outside(&name, true).map_err(|diagnostic| from.locate(diagnostic))?
        };
        let chain = Chain {
            arguments: self.arguments.clone(),
            base: tip,
            base_name: name,
            instructions: Vec::new(),
        };
        Ok(Expanded {
            chain: chain.into(),
            state: State::new(self.arguments, is_scratch.then(Default::default)),
            tip,
        })
    }

    /// The node for a name that is not a stage's: an entry of `bases`, a source or step, or an image.
    fn outside(&mut self, name: &str, is_base: bool) -> Result<Option<NodeId>> {
        let reference = Reference::parse(name).ok();
        let is_meant = |base: &Text| {
            base.text == name
                || (reference.is_some() && Reference::parse(&base.text).ok() == reference)
        };
        self.unused_bases.retain(|base| !is_meant(base));
        let stand_in = self
            .own
            .bases
            .iter()
            .find(|(base, _)| is_meant(base))
            .map(|(_, stand_in)| &stand_in.text);
        let (name, recipe) = (stand_in.map_or(name, String::as_str), self.planner.recipe);
        if recipe.is_other(name, self.name)
            && (stand_in.is_some() || !is_base || recipe.is_image(name)?)
        {
            let node = self.definition(name)?;
            if is_base && node.is_some_and(|node| !self.planner.plan.nodes[node].is_image()) {
                return Err(Diagnostic::new(
                    format!("`{name}` is not an image"),
                    "name an `image` source, or a step that extends one",
                ));
            }
            return Ok(node);
        }
        let image = ImageSource::parse(name).map_err(|why| Diagnostic::new(why, IMAGE_FORMS))?;
        self.add_pinned(name, Declared::Image(image)).map(Some)
    }

    fn definition(&mut self, name: &str) -> Result<Option<NodeId>> {
        if self.planner.is_pinning {
            return Ok(None);
        }
        let position = self.planner.recipe.position(name)?;
        let ids =
            self.planner.add_definitions(self.scope, &[position]).map_err(Diagnostic::in_recipe)?;
        Ok(ids.get(name).copied())
    }

    fn reading(&mut self, origin: &Origin, pattern: &str, stage: usize) -> Result<Option<Reading>> {
        let node = match origin {
            Origin::Context => return self.read_context(pattern),
            Origin::Named(name) => match name.parse().ok().or(self.file.stage_named(name, stage)) {
                Some(earlier) if earlier < stage => self.stage(earlier, false)?.tip,
                None if self.file.stage_named(name, usize::MAX).is_none() => {
                    self.outside(name, false)?
                }
                _ => {
                    return Err(Diagnostic::new(
                        format!("the stage `{name}` does not come before this one"),
                        "move it up",
                    ));
                }
            },
            Origin::Url { url, sha256 } => {
                let shape = Shape::File { name: download_name(url)?, executable: false };
                let source =
                    UrlSource { mirrors: vec![url.clone()], sha256: sha256.clone(), shape };
                Some(self.add_pinned(url, Declared::Url(source))?)
            }
            Origin::Git { url, reference, keeps_git } => {
                let name = format!("{url}#{}", reference.as_deref().unwrap_or_default());
                let (url, reference, keep_git) = (url.clone(), reference.clone(), *keeps_git);
                let depth = std::num::NonZero::new(keep_git.into());
                let source =
                    GitSource { url, reference, submodules: true, lfs: false, keep_git, depth };
                Some(self.add_pinned(&name, Declared::Git(source))?)
            }
        };
        Ok(node.map(|node| Reading { node, context_at: None, own_ignore: None }))
    }

    fn read_context(&mut self, written: &str) -> Result<Option<Reading>> {
        let folder = match &mut self.context {
            _ if self.planner.is_pinning => return Ok(None),
            BuildContext::Folder(folder) => folder,
            BuildContext::Tree(name, inside, ignore) => {
                let (name, context_at, own_ignore) =
                    (name.clone(), Some(inside.clone()), ignore.clone());
                return Ok(self.definition(&name)?.map(|node| Reading {
                    node,
                    context_at,
                    own_ignore,
                }));
            }
        };
        let pattern = PathPattern::new(written).ok().filter(|_| !written.contains(UNKNOWN));
        for path in pattern
            .iter()
            .filter(|pattern| pattern.is_literal())
            .flat_map(|pattern| pattern.expand(|_| Vec::new()))
        {
            let is_behind_link = path.ancestors().any(|path| folder.path.join(path).is_symlink());
            let absent =
                |why: &str| format!("{written} is {why} the context {}", folder.path.display());
            if !folder.ignore.spares_some_of(&path) {
                return Err(Diagnostic::new(absent("ignored in"), "take it out of .dockerignore"));
            }
            if !is_behind_link && !folder.path.join(&path).exists() {
                return Err(Diagnostic::new(
                    absent("not in"),
                    "correct the path, or name another context",
                ));
            }
        }
        folder.wanted = folder
            .wanted
            .take()
            .zip(pattern)
            .map(|(wanted, pattern)| [wanted, vec![pattern]].concat());
        if folder.node.is_none() {
            // mlb.lock changes during the first run, so it is left out of the context. But if .git
            // is copied too, git would then take the checkout for a dirty one.
            let (lock, git) = (self.planner.plan.locking.file.path(), Path::new(".git"));
            let keeps_lock = folder.path.join(git).exists()
                && !folder.ignore.ignores(git)
                && mlb_fetchers::is_tracked_by_git(&lock);
            let source = PathSource {
                name: format!("{}:context", self.planner.plan.locking.name_of(&self.name.text)),
                path: folder.path.clone(),
                project: self.planner.recipe.folder.clone(),
                // The real rules are set once all instructions have been read.
                rules: Rules::Docker(ContextRules::new(
                    &folder.path,
                    Dockerignore::default(),
                    None,
                )),
                leave_out: Vec::from_iter((!keeps_lock).then_some(lock)),
            };
            let draft =
                Draft::part_of(self.name, "context", self.values, Work::Path(Box::new(source)));
            folder.node = Some(self.planner.add_node(self.scope, draft)?);
        }
        Ok(folder.node.map(|node| Reading { node, context_at: None, own_ignore: None }))
    }

    fn add_pinned(&mut self, name: &str, declared: Declared) -> Result<NodeId> {
        let upstream = source::load(self.name, &declared, self.planner.recipe)
            .map_err(Diagnostic::in_recipe)?;
        let pinned = Pinned {
            declared,
            content: Content::Loaded(Arc::new(upstream)),
            onto: Vec::new(),
            hidden: Default::default(),
            is_locked: true,
            span: self.name.span.clone(),
        };
        let draft = Draft::part_of(
            self.name,
            &mlb_store::redact(name),
            self.values,
            Work::Pinned(Box::new(pinned)),
        );
        let id = self.planner.add_node(self.scope, draft)?;
        if self.planner.is_pinning {
            self.planner.add_target(id);
        }
        Ok(id)
    }

    /// Adds an instruction's node, which takes the step's name unless it has a `name`. Its earlier
    /// results are filed under `label`, which stays the same when a line is added above.
    fn add_part(
        &mut self,
        part: Part,
        base: Option<NodeId>,
        name: Option<String>,
        label: String,
    ) -> Result<Option<NodeId>> {
        if self.planner.is_pinning {
            return Ok(None);
        }
        let spec = match &part.chain.instructions[part.len - 1].kind {
            Kind::Run(run) if part.is_run => {
                StepSpec { network: self.spec.network && run.network, ..self.spec.clone() }
            }
            _ => {
                StepSpec { network: false, cpus: None, memory: None, gpus: 0, ..self.spec.clone() }
            }
        };
        let view = View::of_instruction(base, part.origins.values().map(|reading| reading.node));
        let salt = self.planner.plan.locking.salt(&self.name.text).filter(|_| spec.network);
        let pool = self.planner.sites.pool_of(Some(&self.name.text), spec.gpus);
        let step =
            Step { kind: StepKind::Instruction(part), spec, view, salt, pool, ..Step::default() };
        let mut draft = Draft::part_of(self.name, &label, self.values, Work::Step(Box::new(step)));
        draft.name =
            name.map_or(self.name.text.clone(), |name| format!("{}:{name}", self.name.text));
        self.planner.add_node(self.scope, draft).map(Some)
    }
}
