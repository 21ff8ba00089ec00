//! A Dockerfile's build context, and the named contexts that stand in for its stages and images.

use std::path::{Path, PathBuf};

use mlb_fetchers::{ContextRules, Dockerignore, PathPattern, PathSource, Rules};

use super::super::{Draft, Planner};
use super::{Expander, is_same_image};
use crate::dockerfile::action::Origin;
use crate::dockerfile::download;
use crate::dockerfile::select::Selection;
use crate::error::{Diagnostic, Result, TextFile};
use crate::plan::instruction::{DOCKERIGNORE, Reading};
use crate::plan::{NodeId, Work};
use crate::recipe::image::DockerfileSpec;
use crate::recipe::value::Text;

/// The name of the context that a `COPY` without `--from` reads.
pub(super) const MAIN: &str = "context";

/// A context that is a folder of the user's.
pub(super) struct ContextFolder {
    path: PathBuf,
    ignore: Dockerignore,
    node: Option<NodeId>,
    /// The patterns that instructions read from it. It is `None` if one cannot be known in advance.
    wanted: Option<Vec<PathPattern>>,
}

pub(super) enum Context {
    Folder(ContextFolder),
    /// A source or step, a folder in it, and the text of `Dockerfile.dockerignore` if there is one.
    Tree(String, String, Option<String>),
    /// An image in any form of an `image` source, or a source or step that is one.
    Image(String),
    /// A download or a repository, and the folder in that.
    Url(Origin, String),
}

impl Context {
    /// `own_ignore` takes the place of the folder's `.dockerignore` if it exists.
    fn of_folder(path: &Path, own_ignore: Option<PathBuf>, written: &Text) -> Result<Self> {
        let path = path.canonicalize().ok().filter(|path| path.is_dir()).ok_or_else(|| {
            written.diagnostic(
                format!("the context {} is not a folder", path.display()),
                "name a folder, or a source",
            )
        })?;
        let mut files = own_ignore.into_iter().chain([path.join(DOCKERIGNORE)]);
        let mut ignore = Dockerignore::default();
        if let Some(file) = files.find(|file| file.is_file()) {
            ignore = Dockerignore::parse(&TextFile::read(&file)?.text).map_err(|why| {
                Diagnostic::new(format!("{}: {why}", file.display()), "correct it")
            })?;
        }
        Ok(Self::Folder(ContextFolder { path, ignore, node: None, wanted: Some(Vec::new()) }))
    }
}

impl Planner<'_> {
    /// The main context, and then the named ones.
    pub(super) fn contexts(
        &self,
        name: &Text,
        own: &DockerfileSpec,
        dockerfile: &Path,
    ) -> Result<Vec<(String, Context)>> {
        let mut contexts = vec![(MAIN.into(), self.main_context(name, own, dockerfile)?)];
        for (key, written) in &own.contexts {
            if [MAIN, "scratch"].iter().any(|taken| key.text.eq_ignore_ascii_case(taken)) {
                let message = format!("a context cannot be named `{}`", key.text);
                return Err(key.diagnostic(message, "choose another name"));
            }
            contexts.push((key.text.clone(), self.named_context(name, written)?));
        }
        Ok(contexts)
    }

    fn main_context(&self, name: &Text, own: &DockerfileSpec, file: &Path) -> Result<Context> {
        let own_ignore = file.with_added_extension(&DOCKERIGNORE[1..]);
        let definition = self.recipe.definition(&name.text);
        if let Some((tree, inside)) =
            own.context.as_ref().and_then(|it| definition.other_tree(&it.text))
        {
            let ignore = own_ignore.is_file().then(|| TextFile::read(&own_ignore)).transpose()?;
            return Ok(Context::Tree(tree, inside.into(), ignore.map(|file| file.text)));
        }
        let path = match &own.context {
            Some(context) => self.host.locate(&context.text, &definition.names.folder),
            None => file.parent().unwrap_or(file).to_owned(),
        };
        Context::of_folder(&path, Some(own_ignore), own.context.as_ref().unwrap_or(&own.file))
    }

    fn named_context(&self, step: &Text, written: &Text) -> Result<Context> {
        let (text, definition) = (&written.text, self.recipe.definition(&step.text));
        Ok(if let Some(image) = text.strip_prefix("docker-image://") {
            Context::Image(image.into())
        } else if let Some(layout) = text.strip_prefix("oci-layout://") {
            Context::Image(format!("oci:{layout}"))
        } else if download::is_url(text) {
            let parsed = download::parse(text, None, None);
            match parsed.map_err(|diagnostic| diagnostic.at(&written.span))? {
                (origin @ Origin::Git { .. }, folder) => Context::Url(origin, folder),
                (origin, _) => Context::Url(origin, String::new()),
            }
        } else {
            match definition.other_tree(text) {
                None => Context::of_folder(
                    &self.host.locate(text, &definition.names.folder),
                    None,
                    written,
                )?,
                Some((tree, "")) if self.recipe.is_image(&tree)? => {
                    Context::Image(definition.names.split(text).0.into())
                }
                Some((tree, inside)) => Context::Tree(tree, inside.into(), None),
            }
        })
    }

    /// Narrows each folder's source to what the instructions have been found to read.
    pub(super) fn finish_contexts(&mut self, contexts: Vec<(String, Context)>) {
        for (_, context) in contexts {
            if let Context::Folder(ContextFolder { path, ignore, node: Some(node), wanted }) =
                context
                && let Work::Path(source) = &mut self.plan.nodes[node].work
            {
                source.rules = Rules::Docker(ContextRules::new(&path, ignore, wanted));
            }
        }
    }
}

impl Expander<'_, '_, '_> {
    /// The position of the named context that stands in for a stage or an image.
    pub(super) fn context_named(&self, name: &str) -> Option<usize> {
        let is_meant = |key: &str| key.eq_ignore_ascii_case(name) || is_same_image(key, name);
        self.contexts.iter().rposition(|(key, _)| key != MAIN && is_meant(key))
    }

    pub(super) fn read_context(
        &mut self,
        position: usize,
        origin: &Origin,
        selection: &Selection,
    ) -> Result<Option<Reading>> {
        let (node, context_at, own_ignore) = match &self.contexts[position].1 {
            Context::Folder(_) => (self.read_folder(position, selection)?, None, None),
            Context::Image(image) => (self.image(&image.clone(), true, false)?, None, None),
            Context::Tree(name, inside, ignore) => {
                let (name, inside, ignore) = (name.clone(), inside.clone(), ignore.clone());
                (self.definition(&name)?, Some(inside), ignore)
            }
            Context::Url(url, folder) => {
                let (url, folder) = (url.clone(), folder.clone());
                (self.download(&url)?, Some(folder), None)
            }
        };
        Ok(node.map(|node| Reading { context_at, own_ignore, ..Reading::of(origin, node) }))
    }

    fn read_folder(&mut self, position: usize, selection: &Selection) -> Result<Option<NodeId>> {
        let (name, Context::Folder(folder)) = &mut self.contexts[position] else { return Ok(None) };
        if self.planner.is_pinning {
            return Ok(None);
        }
        let written = selection.reach();
        let pattern = PathPattern::new(&written).ok().filter(|_| selection.is_known());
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
            let (lock, git) = (self.planner.locking_of(self.name).file.path(), Path::new(".git"));
            let keeps_lock = folder.path.join(git).exists()
                && !folder.ignore.ignores(git)
                && mlb_fetchers::is_tracked_by_git(&lock);
            let source = PathSource {
                name: format!(
                    "{}:{name}",
                    self.planner.locking_of(self.name).name_of(&self.name.text)
                ),
                path: folder.path.clone(),
                project: self.planner.file_of(self.name).folder.clone(),
                // The real rules are set once all instructions have been read.
                rules: Rules::Docker(ContextRules::new(
                    &folder.path,
                    Dockerignore::default(),
                    None,
                )),
                leave_out: Vec::from_iter((!keeps_lock).then_some(lock)),
            };
            let draft = Draft::part_of(self.name, name, self.values, Work::Path(Box::new(source)));
            folder.node = Some(self.planner.add_node(self.scope, draft)?);
        }
        Ok(folder.node)
    }
}
