//! Every program looks for its locale in glibc's archive and list of aliases, which differ from one
//! machine to the next. For the sandbox's own locale, C.UTF-8, neither makes a difference. So on a
//! host without an archive, where each other locale is seen to be searched for, they count only then.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use memchr::memmem;
use parking_lot::Mutex;

const ARCHIVE: &str = "/usr/lib/locale/locale-archive";
const ALIASES: &str = "/usr/share/locale/locale.alias";
pub(super) const INDEXES: [&str; 2] = [ARCHIVE, ALIASES];

/// The threads that have not found the archive. glibc reads the aliases next.
#[derive(Default)]
pub(super) struct LocaleSearches(Mutex<HashSet<u32>>);

impl LocaleSearches {
    /// Whether glibc opens one of the `INDEXES`. `is_constant` says that the path lies near the calling code.
    pub(super) fn is_for_an_index(&self, thread: u32, path: &Path, is_constant: bool) -> bool {
        if path.as_os_str() == ARCHIVE && is_constant && !path.exists() {
            self.0.lock().insert(thread);
            return true;
        }
        path.as_os_str() == ALIASES && self.0.lock().remove(&thread)
    }
}

/// Whether a path is like `/usr/lib/locale/de_DE/LC_TIME`, and its locale is not C.
pub(super) fn is_of_another_locale(path: &Path) -> bool {
    let path = path.as_os_str().as_bytes();
    memmem::find(path, b"/LC_").is_some_and(|end| {
        let locale = path[..end].rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        locale != b"C" && !locale.starts_with(b"C.")
    })
}
