//! `COPY`, `ADD` and `WORKDIR`. They only edit a tree, so they need no sandbox and no rights.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_fetchers::{Dockerignore, Layering, PathPattern, is_tar};
use mlb_store::{Checkout, Draft, File, Found, Import, LONG_AGO, Last, Meta, Node, Tree};

use super::accounts::Accounts;
use super::build::Build;
use crate::dockerfile::action::{Copy, Item, Origin};
use crate::dockerfile::select::{Selected, select};
use crate::error::{Failure, TextFile};
use crate::plan::instruction::DOCKERIGNORE;

/// Docker's mode for a download.
const DOWNLOADED: u32 = 0o600;

struct Editor<'a> {
    import: Import<'a>,
    /// The metadata of folders that have to be made. Its time is also that of every changed file.
    made: Meta,
}

/// What becomes of the metadata of the copied files.
#[derive(Clone, Copy)]
struct Rules<'a> {
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
    /// Files from a stage keep their times, which keeps its `.pyc` files valid.
    keeps_times: bool,
    /// Makes the labels of hard links unique, so that links hold within one copy and never join two.
    link_prefix: &'a [u8],
}

fn editor<'a>(
    build: &Build<'a>,
    base: &Checkout,
    (uid, gid): (u32, u32),
) -> Result<Editor<'a>, Failure> {
    let mut import = Import::new(build.store, build.cancel)?;
    import.draft = Draft::of(&base.tree);
    import.borrow(base);
    build.inputs.mounted.iter().for_each(|input| import.borrow(&input.checkout));
    Ok(Editor { import, made: Meta { uid, gid, ..Meta::plain(0o755, base.tree.next_time()) } })
}

pub(super) fn make_folder(build: &Build, path: &str, user: &str) -> Result<Checkout, Failure> {
    let base = &build.base_or_scratch()?;
    if matches!(base.tree.follow(Path::new(path)), Some((_, Node::Folder(_)))) {
        return Ok(base.clone());
    }
    let owner = if user.is_empty() { (0, 0) } else { Accounts::of(base)?.owner(user)? };
    let mut editor = editor(build, base, owner)?;
    editor.folder(Path::new(path))?;
    Ok(editor.import.finish(&build.similar_trees())?)
}

pub(super) fn copy(build: &Build, copy: &Copy) -> Result<Checkout, Failure> {
    let base = &build.base_or_scratch()?;
    let owner = copy.owner.as_ref().map(|owner| Accounts::of(base)?.owner(owner)).transpose()?;
    let mut editor = editor(build, base, owner.unwrap_or_default())?;
    let link_prefix = &format!("{} {}\0", base.tree.id(), copy.destination).into_bytes();
    let rules = Rules { owner, mode: copy.mode, keeps_times: false, link_prefix };
    let destination = &copy.destination;
    for item in &copy.items {
        let (origin, pattern, unpacks) = match item {
            Item::Files { origin, pattern, unpacks } => (origin, pattern, *unpacks),
            Item::Text { name, content } => {
                build.step.refuse_secrets_in(name, content)?;
                let path = editor.path_of_file(destination, Path::new(name))?;
                let blob =
                    editor.import.content(&path, content.len() as u64, &mut content.as_bytes())?;
                editor.put(&path, &Node::File(File::plain(blob, 0o644, 0)), rules)?;
                continue;
            }
        };
        let rules = match origin {
            Origin::Named(_) => Rules { keeps_times: true, ..rules },
            Origin::Url { .. } => Rules { mode: rules.mode.or(Some(DOWNLOADED)), ..rules },
            _ => rules,
        };
        let (source, ignore) = build.origin(origin)?;
        let (written, pattern) = (pattern, PathPattern::new(pattern).map_err(Failure::new)?);
        let selected = select(&without_ignored(&source.tree, Path::new(""), &ignore)?, &pattern);
        if selected.is_empty() && pattern.is_literal() {
            return Err(Failure::new(format!("{written} is not in {origin}; correct the path")));
        }
        for Selected { path, real, node } in selected {
            let file = source.path.join(real);
            match &node {
                Node::Folder(tree) => editor
                    .folder(destination.as_ref())
                    .and_then(|at| editor.merge(&at, tree, rules))?,
                Node::File(_) if unpacks && is_tar(&file)? => {
                    let (at, far_ahead) =
                        (&editor.folder(destination.as_ref())?, mlb_store::far_ahead());
                    Layering { at, has_whiteouts: false, owner, far_ahead }
                        .apply_file(&file, &mut editor.import)?;
                }
                leaf => editor
                    .path_of_file(destination, &path)
                    .and_then(|at| editor.put(&at, leaf, rules))?,
            }
        }
    }
    Ok(editor.import.finish(&build.similar_trees())?)
}

impl Build<'_> {
    /// The files that a bind mount shows of a stage, an image or the context.
    pub(super) fn bound(&self, origin: &Origin) -> Result<Checkout, Failure> {
        let (whole, ignore) = self.origin(origin)?;
        if ignore.is_empty() {
            return Ok(whole);
        }
        let mut import = Import::new(self.store, self.cancel)?;
        import.borrow(&whole);
        import.draft = Draft::of(&*without_ignored(&whole.tree, Path::new(""), &ignore)?);
        Ok(import.finish(&[])?)
    }

    /// The tree of a stage, an image or the context, and the rules for what is yet to be left out of it.
    fn origin(&self, origin: &Origin) -> Result<(Checkout, Dockerignore), Failure> {
        let reading = self.step.instruction().and_then(|part| part.origins.get(origin));
        let mut inputs = self.inputs.mounted.iter();
        let found = reading
            .and_then(|reading| Some((reading, inputs.find(|input| input.id == reading.node)?)));
        let (reading, input) =
            found.expect("an action reads only its part's origins, which are its inputs");
        let Some(inside) = &reading.context_at else {
            return Ok((input.checkout.clone(), Dockerignore::default()));
        };
        let Some((real, Node::Folder(tree))) = input.checkout.tree.follow(Path::new(inside)) else {
            return Err(Failure::new(format!(
                "its context has no folder {inside}; correct `context`"
            )));
        };
        let (path, mut ignore) = (input.checkout.path.join(real), Dockerignore::default());
        if let Some(text) = &reading.own_ignore {
            ignore = Dockerignore::parse(text).map_err(Failure::new)?;
        } else if let Some((real, Node::File(_))) = tree.follow(Path::new(DOCKERIGNORE)) {
            let file = TextFile::read(&path.join(real))
                .map_err(|diagnostic| Failure::new(diagnostic.message))?;
            ignore = Dockerignore::parse(&file.text).map_err(Failure::new)?;
        }
        Ok((Checkout { tree, path }, ignore))
    }
}

fn without_ignored(
    tree: &Arc<Tree>,
    path: &Path,
    ignore: &Dockerignore,
) -> Result<Arc<Tree>, Failure> {
    if ignore.is_empty() {
        return Ok(tree.clone());
    }
    let mut draft = Draft::of(tree);
    for (name, node) in tree.children() {
        let path = path.join(name);
        let folder = node.as_folder().filter(|_| ignore.spares_some_of(&path));
        match folder.map(|folder| without_ignored(folder, &path, ignore)).transpose()? {
            Some(rest) if rest.children().next().is_some() || !ignore.ignores(&path) => {
                draft.put(name, Node::Folder(rest), tree.meta())?;
            }
            _ if ignore.ignores(&path) => draft.remove(name)?,
            _ => {}
        }
    }
    Ok(draft.finish())
}

fn clash(path: &Path, is: &str) -> Failure {
    Failure::new(format!(
        "/{} is {is} in the image; remove it first, or name another path",
        path.display()
    ))
}

impl Editor<'_> {
    /// Makes the folder that a path leads to, and gives its real path.
    fn folder(&mut self, path: &Path) -> Result<PathBuf, Failure> {
        let real = self.import.draft.resolve(path, Last::Follow)?;
        if let Some(file) = real.ancestors().find(|path| self.import.draft.leaf(path).is_some()) {
            return Err(clash(file, "a file"));
        }
        self.import.draft.folder(&real, &self.made)?;
        Ok(real)
    }

    fn path_of_file(&mut self, destination: &str, source: &Path) -> Result<PathBuf, Failure> {
        let real = self.import.draft.resolve(Path::new(destination), Last::Follow)?;
        if destination.ends_with('/') || self.import.draft.is_folder(&real) {
            return Ok(self.folder(&real)?.join(source.file_name().unwrap_or_default()));
        }
        self.folder(real.parent().unwrap_or(&real)).map(|_| real)
    }

    fn merge(&mut self, into: &Path, tree: &Tree, rules: Rules) -> Result<(), Failure> {
        for (name, node) in tree.children() {
            let path = into.join(name);
            let Node::Folder(inner) = node else {
                self.put(&path, node, rules)?;
                continue;
            };
            let real = self.folder(&path)?;
            let mut meta = inner.meta().clone();
            rules.apply(&mut meta, self.made.mtime);
            self.import.draft.folder(&real, &self.made)?.meta = meta;
            self.merge(&real, inner, rules)?;
        }
        Ok(())
    }

    fn put(&mut self, path: &Path, leaf: &Node, mut rules: Rules) -> Result<(), Failure> {
        match self.import.draft.get(path) {
            Some(Found::Folder) => return Err(clash(path, "a folder")),
            // What was made from the old file must not look up to date.
            Some(Found::Leaf(old)) => rules.keeps_times &= old == leaf,
            None => {}
        }
        let mut node = leaf.with_meta(&|meta| rules.apply(meta, self.made.mtime));
        if let Node::File(File { link_label: Some(label), .. }) = &mut node {
            *label = [rules.link_prefix, label].concat().into();
        }
        self.import.put(path, node)?;
        // Caches, such as that of fonts, watch a folder's time.
        self.import.draft.folder(path.parent().unwrap_or(path), &self.made)?.meta.mtime =
            self.made.mtime;
        Ok(())
    }
}

impl Rules<'_> {
    fn apply(self, meta: &mut Meta, now: i64) {
        (meta.uid, meta.gid) = self.owner.unwrap_or((meta.uid, meta.gid));
        meta.mode = self.mode.unwrap_or(meta.mode);
        // What a build by hand has left in the context must stay older than its source.
        if !self.keeps_times && meta.mtime != LONG_AGO {
            meta.mtime = now;
        }
    }
}
