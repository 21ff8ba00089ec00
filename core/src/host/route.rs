//! Resolves a path as the kernel does, and notes the symlinks on the way.

use std::path::{Component, Path, PathBuf};

use crate::sandbox::layout;

pub(super) const MAX_LINKS: usize = 40;

pub(super) struct Route {
    pub(super) real: PathBuf,
    /// The symlinks, each with its target, that make the path lead to `real` inside a step.
    pub(super) links: Vec<(PathBuf, PathBuf)>,
}

impl Route {
    /// Gives `None` if the path is relative or leads nowhere.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let mut route = Self { real: PathBuf::new(), links: Vec::new() };
        let mut left = path.is_absolute().then(|| path.to_owned())?;
        loop {
            let mut components = left.components();
            let Some(next) = components.next() else { return Some(route) };
            let mut rest = components.as_path().to_owned();
            match next {
                Component::ParentDir => drop(route.real.pop()),
                Component::CurDir => {}
                _ => route.real.push(next),
            }
            if route.real.symlink_metadata().ok()?.is_symlink() {
                let target = route.real.read_link().ok()?;
                route.note_link(&target, &rest)?;
                route.real.pop();
                rest = target.join(rest);
            }
            left = rest;
        }
    }

    fn note_link(&mut self, target: &Path, rest: &Path) -> Option<()> {
        // On many clusters `/home` is a link. A step has its own, so the link moves one level down.
        let link = if layout::would_be_covered_by(&self.real) {
            let name = rest.components().next()?;
            (self.real.join(name), self.real.canonicalize().ok()?.join(name))
        } else {
            (self.real.clone(), target.to_owned())
        };
        self.links.push(link);
        (self.links.len() <= MAX_LINKS).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_route_ends_where_the_kernels_does() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("a/b")).unwrap();
        std::fs::write(top.join("a/file"), "").unwrap();
        for (link, target) in [("deep", "a/b"), ("a/b/up", "../file"), ("loop", "loop")] {
            symlink(target, top.join(link)).unwrap();
        }
        for path in ["deep/up", "deep/../file", "deep/.", "loop", "deep/none"] {
            let path = top.join(path);
            assert_eq!(Route::of(&path).map(|route| route.real), path.canonicalize().ok());
        }
        let links = [(top.join("deep"), "a/b".into()), (top.join("a/b/up"), "../file".into())];
        assert_eq!(Route::of(&top.join("deep/up")).unwrap().links, links);
    }
}
