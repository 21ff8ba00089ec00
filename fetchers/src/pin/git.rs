//! What a pin records of a git repository besides its commit: the tags and branches for `keep_git`.

use serde::Deserialize;

/// The number of digits that git shortens an id to in a small repository.
pub(crate) const MIN_ABBREV: u32 = 7;

/// The refs of one repository.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refs {
    /// The repository's path in the source, if it is a submodule.
    pub(crate) submodule: Option<String>,
    /// The full name of the tag or branch that is checked out; none for a bare commit.
    pub(crate) head: Option<String>,
    /// The full name of upstream's default branch, if it is among `refs`.
    pub(crate) default: Option<String>,
    /// How many digits a shortened id has in a full clone. Git derives that from the number of objects, and
    /// mlb keeps fewer, so it is recorded.
    pub(crate) abbrev: Option<u32>,
    pub(crate) refs: Vec<Ref>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Ref {
    /// The full name, such as `refs/tags/v1`.
    pub(crate) name: String,
    pub(crate) commit: String,
    /// For an annotated tag: when it was made, in seconds since 1970.
    pub(crate) tagged: Option<u64>,
    /// For an annotated tag that was renamed: the name that it was made with.
    pub(crate) tagged_as: Option<String>,
    /// For a tag of a tag: the text of each tag object between it and the commit, outermost first.
    /// `git describe` prints the id of the first, so they are kept whole.
    #[serde(default)]
    pub(crate) inner: Vec<String>,
}

pub(crate) const TAGS: &str = "refs/tags/";
pub(crate) const HEADS: &str = "refs/heads/";

impl Ref {
    /// A branch, or a lightweight tag.
    pub(crate) fn plain(name: String, commit: &str) -> Self {
        Self { name, commit: commit.into(), tagged: None, tagged_as: None, inner: Vec::new() }
    }

    pub(crate) fn is_valid(&self) -> bool {
        is_full_name(&self.name)
            && is_commit_id(&self.commit)
            && self.tagged_as.iter().all(|name| is_ref_name(name))
    }
}

pub(crate) fn is_full_name(name: &str) -> bool {
    (name.starts_with(TAGS) || name.starts_with(HEADS)) && is_ref_name(name)
}

impl Refs {
    pub(crate) fn is_valid(&self) -> bool {
        self.head.iter().chain(&self.default).all(|name| is_full_name(name))
            && self.abbrev.is_none_or(|digits| (MIN_ABBREV..=40).contains(&digits))
            && self.refs.iter().all(Ref::is_valid)
    }
}

/// The nearest tag. Older locks have this in place of [`Refs`].
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tag {
    pub(crate) name: String,
    pub(crate) commit: String,
}

pub(crate) fn is_commit_id(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether text may name a ref. This is stricter than git, so that it can be no option and no refspec.
pub fn is_ref_name(text: &str) -> bool {
    let is_special = |c: char| c.is_whitespace() || c.is_control() || "~^:?*[\\".contains(c);
    !(text.is_empty()
        || text.starts_with(['-', '+', '/'])
        || text.contains("..")
        || text.contains(is_special))
}

/// The refs for a pin from an older lock, which has only the nearest tag.
pub(crate) fn refs_of_tag(tag: Option<&Tag>) -> Refs {
    let annotated = |Tag { name, commit }: &Tag| Ref {
        tagged: Some(0),
        ..Ref::plain(format!("{TAGS}{name}"), commit)
    };
    Refs { refs: tag.into_iter().map(annotated).collect(), ..Refs::default() }
}
