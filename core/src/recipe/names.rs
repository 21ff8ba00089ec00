//! What the names and relative paths in a source or step stand for.
//!
//! A name from an included recipe is *qualified*, as in `feat/wheel`. That form is the same whichever
//! recipe includes it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::value::Text;
use crate::error::{Diagnostic, Result};

#[derive(Clone, Debug)]
pub(crate) struct Names {
    /// The prefix of the definition's own recipe, then those of the templates that it uses.
    pub(super) prefixes: Vec<String>,
    /// The qualified names in its recipe, and in all that this includes.
    pub(super) known: Arc<BTreeSet<String>>,
    /// Its recipe's folder.
    pub(crate) folder: PathBuf,
}

impl Names {
    /// The qualified name of the source or step that a written name means, if there is one.
    pub(crate) fn find(&self, written: &str) -> Option<String> {
        let own = &self.prefixes[0];
        let is_qualified = written.contains('/') && (own.is_empty() || !written.starts_with(own));
        let candidates = self.prefixes.iter().map(|prefix| format!("{prefix}{written}"));
        candidates.chain(is_qualified.then(|| written.into())).find(|it| self.known.contains(it))
    }

    /// Makes a qualified name known that no file has.
    pub(super) fn add(&mut self, name: &str) {
        Arc::make_mut(&mut self.known).insert(name.into());
    }

    /// An unknown name is taken for one of the own recipe, and is reported when it is looked up.
    pub(super) fn qualify(&self, written: Text) -> Text {
        let own = || format!("{}{}", self.prefixes[0], written.text);
        written.with(&self.find(&written.text).unwrap_or_else(own))
    }

    /// Splits `NAME/folder` or `RECIPE/NAME/folder` into the name as it is written, and the folder.
    pub(crate) fn split<'t>(&self, written: &'t str) -> (&'t str, &'t str) {
        let mut ends = written.match_indices('/').map(|(at, _)| at).chain([written.len()]);
        let first = ends.next().unwrap_or_default();
        let end = ends.next().filter(|end| self.find(&written[..*end]).is_some()).unwrap_or(first);
        (&written[..end], written[end..].strip_prefix('/').unwrap_or_default())
    }

    /// A file's path that means the same from any folder, if the recipe is an included one.
    pub(super) fn anchored(&self, path: &str) -> String {
        match self.prefixes[0].is_empty() || path.starts_with("~/") {
            true => path.into(),
            false => self.folder.join(path).to_string_lossy().into_owned(),
        }
    }
}

/// A qualified name as its own recipe writes it.
pub(crate) fn unqualified(name: &str) -> &str {
    name.split_once('/').map_or(name, |(_, own)| own)
}

/// Qualifies a name that is written in the recipe with this prefix, unless it is of another recipe.
pub(crate) fn in_recipe(prefix: &str, name: &str) -> String {
    if name.contains('/') { name.into() } else { format!("{prefix}{name}") }
}

/// A name must work as a folder under `/mlb`, a part of `PATH` and a word in scripts.
pub(super) fn check_name(name: &Text) -> Result<()> {
    let text = &name.text;
    let allowed = |c: char| {
        "_-.+".contains(c)
            || c.is_alphanumeric()
            || !(c.is_ascii() || c.is_whitespace() || c.is_control())
    };
    if text.is_empty()
        || text.len() > 100
        || text.starts_with(['.', '-'])
        || !text.chars().all(allowed)
    {
        let remedy =
            "use up to 100 bytes of letters, digits and `_-.+`, and start with neither `.` nor `-`";
        return Err(Diagnostic::new(format!("{text:?} cannot be a name"), remedy).at(&name.span));
    }
    Ok(())
}
