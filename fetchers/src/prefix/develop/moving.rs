//! Moving an environment: its new path takes the place of the old one in its files and symlinks.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use mlb_store::{Checkout, File, Node, Symlink};
use rayon::prelude::*;

use crate::Error;
use crate::error::Result;
use crate::prefix::conda::{Holding, files_of_conda};
use crate::prefix::relocate::{self, Move};
use crate::prefix::{Prefix, leaves};

/// What a file needs.
enum Edit {
    Text,
    Binary,
    /// It is a binary that has no room for a longer path.
    Impossible,
}

/// A wheel's files were made elsewhere, and conda lists those of its own that hold the path. All others
/// have to be read.
fn edit_for(
    environment: &Checkout,
    path: &Path,
    (of_conda, site): (&HashMap<PathBuf, Holding>, Option<&Path>),
    old: &[u8],
) -> io::Result<Option<Edit>> {
    let is_of_wheel =
        site.is_some_and(|site| path.starts_with(site) && path.parent() != Some(site));
    Ok(match of_conda.get(path) {
        Some(Holding::Text) => Some(Edit::Text),
        Some(Holding::Binary) => Some(Edit::Binary),
        // The installer writes the programs in `bin` for a package's entry points.
        Some(Holding::Nothing) if !path.starts_with("bin") => None,
        // Python corrects the paths in bytecode when it loads that.
        _ if is_of_wheel || path.extension().is_some_and(|it| it == "pyc") => None,
        _ => match environment.locate(path)? {
            file if !relocate::contains(&file, old)? => None,
            file if !relocate::contains(&file, b"\0")? => Some(Edit::Text),
            _ => Some(Edit::Impossible).filter(|_| !of_conda.contains_key(path)),
        },
    })
}

impl Prefix<'_> {
    /// `environment` is the base, and was made at the path `old`. Gives warnings.
    pub(super) fn move_from(&mut self, old: &str, environment: &Checkout) -> Result<Vec<String>> {
        let (mut entries, mut stuck) = (Vec::new(), Vec::new());
        leaves(&environment.tree, Path::new(""), &mut entries);
        let (of_conda, site) =
            (files_of_conda(environment)?, self.python.map(|it| it.site_packages()));
        let examine = |(path, node): &(PathBuf, &Node)| match node {
            Node::File(_) => {
                edit_for(environment, path, (&of_conda, site.as_deref()), old.as_bytes())
            }
            _ => Ok(None),
        };
        let edits: Vec<_> = entries.par_iter().map(examine).collect::<io::Result<_>>()?;
        let new = self.place.clone();
        let change = Move { old: old.as_bytes(), new: new.as_bytes(), is_placeholder: false };
        for ((path, node), edit) in entries.into_iter().zip(edits) {
            let relocate = match (node, edit) {
                (Node::Symlink(link), _) => {
                    if let Ok(inside) = link.target().strip_prefix(old) {
                        let link = Symlink::plain(&Path::new(&new).join(inside), link.meta.mtime);
                        self.import.put(&path, Node::Symlink(link))?;
                    }
                    continue;
                }
                (_, Some(Edit::Text)) => Move::script,
                (_, Some(Edit::Binary)) => Move::binary,
                (_, edit) => {
                    stuck.extend(edit.map(|_| path));
                    continue;
                }
            };
            let Node::File(file) = node else { continue };
            let blob =
                self.import.content_by(|to| relocate(&change, &environment.locate(&path)?, to));
            let context = format!("cannot move {}", path.display());
            let blob =
                blob.map_err(|why| Error::wrap(context, why, "name a shorter path with --to"))?;
            self.remove_all([path.clone()])?;
            self.import.put(&path, Node::File(File { blob, ..file.clone() }))?;
        }
        let warning = || {
            format!(
                "these binaries name {old}, and may not work elsewhere: {}",
                mlb_store::some_paths(&stuck)
            )
        };
        Ok(Vec::from_iter((!stuck.is_empty()).then(warning)))
    }
}
