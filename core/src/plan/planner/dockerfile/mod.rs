//! Expanding a `dockerfile` step into a node for each instruction, base image and download.

mod arguments;
mod context;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use mlb_fetchers::{Declared, GitSource, ImageSource, Reference, Shape, UrlSource};

use self::context::Context;
use super::{Draft, Planner, Values};
use crate::dockerfile::action::{Action, Origin};
use crate::dockerfile::instruction::{Instruction, Kind};
use crate::dockerfile::select::Selection;
use crate::dockerfile::state::State;
use crate::dockerfile::{Arguments, Dockerfile, download};
use crate::error::{Diagnostic, Result, TextFile};
use crate::plan::instruction::{Chain, Part, Reading, Role};
use crate::plan::scope::Scope;
use crate::plan::source::{self, Content, Pinned};
use crate::plan::view::View;
use crate::plan::{NodeId, Step, StepKind, Work};
use crate::recipe::image::DockerfileSpec;
use crate::recipe::source::IMAGE_FORMS;
use crate::recipe::step::StepSpec;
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

/// What an instruction's node is called after the step's name.
struct Naming {
    /// Its line. The last node has none, and so takes the step's own name.
    name: Option<String>,
    /// Its earlier results are filed under this, which stays the same when a line is added above.
    label: String,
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
    /// The main context comes first.
    contexts: Vec<(String, Context)>,
    stages: HashMap<usize, Expanded<'a>>,
    unused_bases: Vec<&'a Text>,
    /// The names of the `ARG`s in the file and in its bases' triggers.
    declared: BTreeSet<String>,
}

/// Whether two names are spellings of one image, as `debian` and `docker.io/library/debian:latest` are.
fn is_same_image(one: &str, other: &str) -> bool {
    one == other || Reference::parse(one).is_ok_and(|it| Reference::parse(other).ok() == Some(it))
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
        let path = self.host.locate(&own.file.text, &self.file_of(name).folder);
        if !path.is_file() {
            let remedy =
                "name a file of the project; a Dockerfile is read before any source is fetched";
            return Err(own
                .file
                .diagnostic(format!("there is no file {}", path.display()), remedy));
        }
        let text = Arc::new(TextFile::read(&path.components().collect::<PathBuf>())?);
        let in_file = |diagnostic: Diagnostic| diagnostic.within(&text);
        let file = &Dockerfile::parse(&text.text).map_err(in_file)?;
        self.warnings.extend(file.enforces_checks.then(|| {
            format!(
                "the Dockerfile of `{}` asks for Docker's build checks, which mlb does not run; `docker build --check` does",
                name.text
            )
        }));
        let last = match &own.stage {
            None => file.stages.len() - 1,
            Some(stage) => file.stage_named(&stage.text, usize::MAX).ok_or_else(|| {
                let names = file.stages.iter().filter_map(|stage| stage.name.as_deref());
                Diagnostic::unknown("stage", &stage.text, names).at(&stage.span)
            })?,
        };
        let mut values = values.clone();
        let given = self.given_arguments((file, own), &mut spec, &mut values);
        let arguments = &Arc::new(file.arguments(given, &file.stages[last]).map_err(in_file)?);
        let mut expander = Expander {
            contexts: self.contexts(name, own, &path)?,
            planner: self,
            scope,
            name,
            spec: &spec,
            own,
            values: &values,
            file,
            arguments,
            stages: HashMap::new(),
            unused_bases: own.bases.iter().map(|(base, _)| base).collect(),
            declared: file.declared().map(Into::into).collect(),
        };
        let tip = expander.stage(last, true).map(|stage| stage.tip).map_err(in_file);
        let Expander { contexts, unused_bases, declared, .. } = expander;
        let unused = |base: &Text| {
            format!(
                "nothing that `{}` builds is named {}, so its stand-in is not used",
                name.text, base.text
            )
        };
        let warnings = Vec::from_iter(unused_bases.into_iter().map(unused));
        self.warnings.extend(warnings);
        // A mistyped argument comes first, as it may be why the rest cannot be planned.
        let tip = self.check_declared(own, &declared).and(tip)?;
        self.finish_contexts(contexts);
        Ok(tip)
    }

    /// The `ONBUILD` triggers that an image is expected to have. Its key checks this guess.
    fn triggers_of(&self, image: NodeId) -> Vec<String> {
        let node = &self.plan.nodes[image];
        if let Some(found) = self.recipe.found_triggers.get(&node.title) {
            return found.clone();
        }
        if let Some(own) = node.step().and_then(|step| step.spec.config.as_ref()?.onbuild.clone()) {
            return own;
        }
        match (node.step().and_then(Step::instruction), node.base()) {
            (Some(part), _) => part.chain.own_triggers(),
            (None, Some(base)) => self.triggers_of(base),
            (None, None) => (self.plan.recipe_of(image).locking.known_pin(node, None))
                .and_then(|entry| entry.pin.identity.image_config())
                .map_or_else(Vec::new, |config| config.on_build.clone()),
        }
    }
}

impl<'a> Expander<'a, '_, '_> {
    /// Adds a stage's nodes. The last stage ends in a node with the step's name and the image's config.
    fn stage(&mut self, position: usize, is_last: bool) -> Result<Expanded<'a>> {
        if let Some(known) = self.stages.get(&position) {
            return Ok(known.clone());
        }
        let stage = &self.file.stages[position];
        let from = &stage.instructions[0];
        let (base, written) = match &stage.name {
            Some(name) if self.context_named(name).is_some() => (name.clone(), &[][..]),
            _ => (self.arguments.base_of(stage)?, &stage.instructions[1..]),
        };
        let (Expanded { chain, mut state, mut tip }, triggers) =
            self.base(base, position).map_err(|diagnostic| from.locate(diagnostic))?;
        let mut instructions = vec![from.clone()];
        for trigger in &triggers {
            let trigger = from.followed_by(trigger)?;
            self.declared.extend(trigger.declared().map(Into::into));
            instructions.push(trigger.into());
        }
        instructions.extend_from_slice(written);
        let mut chain = Chain::clone(&chain);
        let first = chain.instructions.len();
        chain.instructions.extend_from_slice(&instructions);
        let (chain, mut is_closed) = (Arc::new(chain), false);
        for (ordinal, instruction) in instructions.iter().enumerate() {
            let Some(action) = state.apply(instruction)? else { continue };
            is_closed = is_last
                && ordinal + 1 == instructions.len()
                && matches!(action, Action::Configure(_));
            let is_twin = |above: &&Arc<Instruction>| above.digest() == instruction.digest();
            let twins = instructions[..ordinal].iter().filter(is_twin).count();
            let naming = match instruction.line {
                _ if is_closed => Naming { name: None, label: position.to_string() },
                line => Naming {
                    name: Some(match ordinal <= triggers.len() {
                        true => format!("{line}.{ordinal}"),
                        false => line.to_string(),
                    }),
                    label: format!("{position}.{:.8}.{twins}", instruction.digest()),
                },
            };
            let mut part = self.part(&chain, first + ordinal + 1, Role::Instruction, is_closed);
            part.is_run = matches!(action, Action::Run(_));
            for (origin, selection) in action.reads() {
                let reading = self.reading(origin, &selection, position);
                if let Some(whole) = reading.map_err(|diagnostic| instruction.locate(diagnostic))? {
                    let narrowed = self.narrowed(whole, selection, (&part, &naming))?;
                    part.readings.push(narrowed);
                }
            }
            tip = self.add_part(part, tip, naming)?;
        }
        if (is_last && !is_closed) || tip.is_none() {
            let part = self.part(&chain, chain.instructions.len(), Role::Closing, is_last);
            let name = (!is_last).then(|| from.line.to_string());
            tip = self.add_part(part, tip, Naming { name, label: position.to_string() })?;
        }
        Ok(self.stages.entry(position).or_insert(Expanded { chain, state, tip }).clone())
    }

    fn part(&self, chain: &Arc<Chain>, len: usize, role: Role, is_last: bool) -> Part {
        let labels = self.own.labels.iter().filter(|_| is_last);
        let labels = BTreeMap::from_iter(
            labels.map(|(name, value)| (name.text.clone(), value.text.clone())),
        );
        let (chain, readings) = (chain.clone(), Vec::new());
        Part { chain, len, role, is_last, labels, readings, is_run: false }
    }

    /// What a stage starts from, and the instructions that come before its own.
    fn base(&mut self, name: String, position: usize) -> Result<(Expanded<'a>, Vec<String>)> {
        let context = self.context_named(&name).map(|context| &self.contexts[context].1);
        let (image, mut triggers) = match (context, self.file.stage_named(&name, position)) {
            (Some(Context::Image(image)), _) => (Some((image.clone(), true)), Vec::new()),
            (Some(_), _) => (None, vec![format!("COPY --from={name} / /")]),
            (None, Some(earlier)) => {
                let earlier = self.stage(earlier, false)?;
                let triggers = earlier.state.triggers().to_vec();
                return Ok((earlier, triggers));
            }
            (None, None) => (Some(self.stand_in_for(&name)), Vec::new()),
        };
        let image = image.filter(|(image, _)| image != "scratch");
        let state = State::new(self.arguments, image.is_none().then(Default::default));
        let tip = image.map(|(image, is_given)| self.image(&image, is_given, true)).transpose()?;
        let (base, arguments) = (tip.flatten(), self.arguments.clone());
        let of_base = base.map(|base| self.planner.triggers_of(base)).unwrap_or_default();
        triggers.extend_from_slice(&of_base);
        let chain = Chain { arguments, base, base_triggers: of_base, instructions: Vec::new() };
        Ok((Expanded { chain: chain.into(), state, tip: base }, triggers))
    }

    /// What `bases` gives in place of an image's name, or else that name, and whether it was given.
    fn stand_in_for(&mut self, name: &str) -> (String, bool) {
        self.unused_bases.retain(|base| !is_same_image(&base.text, name));
        let found = self.own.bases.iter().find(|(base, _)| is_same_image(&base.text, name));
        found.map_or((name.into(), false), |(_, stand_in)| (stand_in.text.clone(), true))
    }

    /// The node of a source or step, or else of an image. `is_given` marks a name from the recipe.
    fn image(&mut self, name: &str, is_given: bool, is_base: bool) -> Result<Option<NodeId>> {
        let recipe = self.planner.recipe;
        if let Some(other) = recipe.definition(&self.name.text).other(name)
            && (is_given || !is_base || recipe.is_image(&other)?)
        {
            let node = self.definition(&other)?;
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

    fn reading(
        &mut self,
        origin: &Origin,
        selection: &Selection,
        stage: usize,
    ) -> Result<Option<Reading>> {
        let node = match origin {
            Origin::Context => return self.read_context(0, origin, selection),
            Origin::Named(name) if let Some(context) = self.context_named(name) => {
                return self.read_context(context, origin, selection);
            }
            Origin::Named(name) => match name.parse().ok().or(self.file.stage_named(name, stage)) {
                Some(earlier) if earlier < stage => {
                    let Expanded { chain, tip, .. } = self.stage(earlier, false)?;
                    let stage = Some(chain);
                    return Ok(tip.map(|node| Reading { stage, ..Reading::of(origin, node) }));
                }
                None if self.file.stage_named(name, usize::MAX).is_none() => {
                    let (name, is_given) = self.stand_in_for(name);
                    self.image(&name, is_given, false)?
                }
                _ => {
                    return Err(Diagnostic::new(
                        format!("the stage `{name}` does not come before this one"),
                        "move it up",
                    ));
                }
            },
            Origin::Url { .. } | Origin::Git { .. } => self.download(origin)?,
        };
        Ok(node.map(|node| Reading::of(origin, node)))
    }

    /// Puts a node with only the selected files between a stage, step or image and the `reader`. The
    /// reader's key then follows from that node's result, with no listing of the whole, and to run it
    /// takes only those files.
    fn narrowed(
        &mut self,
        whole: Reading,
        selection: Selection,
        (reader, naming): (&Part, &Naming),
    ) -> Result<Reading> {
        let is_users_folder = matches!(self.planner.plan.nodes[whole.node].work, Work::Path(_));
        let is_named = matches!(whole.origin, Origin::Named(_)) && whole.context_at.is_none();
        if is_users_folder || !is_named || !selection.is_known() {
            return Ok(whole);
        }
        let chain = Arc::new(Chain { base: None, ..Chain::clone(&reader.chain) });
        let mut part = self.part(&chain, reader.len, Role::Excerpt(selection.clone()), false);
        part.readings.push(whole.clone());
        let numbered = |own: &String| format!("{own}:from{}", reader.readings.len() + 1);
        let naming =
            Naming { name: naming.name.as_ref().map(numbered), label: numbered(&naming.label) };
        Ok(match self.add_part(part, None, naming)? {
            Some(node) => Reading { node, only: Some(selection), stage: None, ..whole },
            None => whole,
        })
    }

    fn download(&mut self, origin: &Origin) -> Result<Option<NodeId>> {
        match origin.clone() {
            Origin::Url { url, sha256 } => {
                let shape = Shape::File { name: download::file_name(&url)?, executable: false };
                let source = UrlSource { mirrors: vec![url.clone()], sha256, shape };
                self.add_pinned(&url, Declared::Url(source)).map(Some)
            }
            Origin::Git { url, reference, keeps_git: keep_git, has_submodules: submodules } => {
                let name = format!("{url}#{}", reference.as_deref().unwrap_or_default());
                let depth = std::num::NonZero::new(keep_git.into());
                let source = GitSource { url, reference, submodules, lfs: false, keep_git, depth };
                self.add_pinned(&name, Declared::Git(source)).map(Some)
            }
            Origin::Context | Origin::Named(_) => Ok(None),
        }
    }

    fn add_pinned(&mut self, name: &str, declared: Declared) -> Result<NodeId> {
        let upstream = source::load(self.name, &declared, self.planner.file_of(self.name))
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

    fn add_part(
        &mut self,
        part: Part,
        base: Option<NodeId>,
        Naming { name, label }: Naming,
    ) -> Result<Option<NodeId>> {
        if self.planner.is_pinning {
            return Ok(None);
        }
        let instruction = &part.chain.instructions[part.len - 1];
        let mut spec = match &instruction.kind {
            Kind::Run(run) if part.is_run && run.needs_gpu && self.spec.gpus == 0 => {
                return Err(instruction.diagnostic(
                    "this RUN asks for a GPU, and its step has none",
                    "name the Dockerfile in a step of a recipe, with gpus = 1",
                ));
            }
            Kind::Run(run) if part.is_run => {
                StepSpec { network: self.spec.network && run.network, ..self.spec.clone() }
            }
            _ => {
                StepSpec { network: false, cpus: None, memory: None, gpus: 0, ..self.spec.clone() }
            }
        };
        let mut reads = Vec::from_iter(part.readings.iter().map(|reading| reading.node));
        reads.sort_unstable();
        reads.dedup();
        // What an uncached step makes is never uploaded, and so neither is a part of it.
        let is_uncached =
            |id: &NodeId| self.planner.plan.nodes[*id].step().is_some_and(|step| !step.spec.cache);
        spec.cache &= !(part.is_excerpt() && reads.iter().any(is_uncached));
        let view =
            View::of_instruction(&self.planner.file_of(self.name).prefix, base, reads.into_iter());
        let salt =
            self.planner.locking_of(self.name).salt(&self.name.text).filter(|_| spec.network);
        let pool = self.planner.sites.pool_of(Some(&self.name.text), spec.gpus);
        let step =
            Step { kind: StepKind::Instruction(part), spec, view, salt, pool, ..Step::default() };
        let mut draft = Draft::part_of(self.name, &label, self.values, Work::Step(Box::new(step)));
        draft.name =
            name.map_or(self.name.text.clone(), |name| format!("{}:{name}", self.name.text));
        self.planner.add_node(self.scope, draft).map(Some)
    }
}
