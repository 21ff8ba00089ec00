//! Reads the files of the modules that Environment Modules or Lmod has loaded. They are programs in Tcl
//! or Lua, so they give only the names of variables: the values are the caller's present ones.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use mlb_store::cloud::Variables;

const MAX_MODULES: usize = 1000;
const MAX_FILE: u64 = 1 << 20;
const SETTERS: [&str; 2] = ["setenv", "pushenv"];
const EXTENDERS: [&str; 4] = ["prepend-path", "append-path", "prepend_path", "append_path"];
const SPELLINGS_OF_HOME: [&str; 4] = ["$env(HOME)", "$::env(HOME)", "${HOME}", "$HOME"];

#[derive(Debug, Default)]
pub(super) struct Modules {
    /// The variables that a module sets as a whole.
    pub(super) set: BTreeSet<String>,
    /// The lists that a module adds to. They also hold entries of the user's own.
    pub(super) extended: BTreeSet<String>,
    /// The absolute paths that the files spell out.
    pub(super) paths: BTreeSet<PathBuf>,
    /// Each module as `name/version` and `name-version`, in lower case.
    titles: Vec<String>,
}

impl Modules {
    pub(super) fn loaded(env: &Variables) -> Self {
        let list = |name| env.get(name).into_iter().flat_map(|it| it.split(':')).take(MAX_MODULES);
        let files = list("_LMFILES_").map(Path::new).filter(|file| file.is_file());
        let texts = files.filter_map(|file| mlb_store::read_text(file, MAX_FILE).ok());
        // Environment Modules keeps here the commands that it made of `source-sh`.
        let sourced = env.get("__MODULES_LMSOURCESH").map(String::from);
        let mut modules = Self::default();
        for text in texts.chain(sourced) {
            modules.read(&text, env.get("HOME").unwrap_or_default());
        }
        for title in list("LOADEDMODULES").filter(|title| title.contains('/')) {
            modules.titles.extend([title.to_lowercase(), title.to_lowercase().replace('/', "-")]);
        }
        modules
    }

    /// Whether a path has a module's name and version in it, as one that a file computes mostly has.
    pub(super) fn has_title_in(&self, path: &str) -> bool {
        let path = path.to_lowercase();
        self.titles.iter().any(|title| path.contains(&format!("/{title}")))
    }

    fn read(&mut self, text: &str, home: &str) {
        let text =
            SPELLINGS_OF_HOME.iter().fold(text.to_owned(), |text, it| text.replace(it, home));
        let lines = text.lines().map(str::trim_start);
        let code = lines.filter(|line| !line.starts_with('#') && !line.starts_with("--"));
        let is_gap = |c: char| c.is_whitespace() || "\"'(){},;:|&<=".contains(c);
        let words: Vec<_> =
            code.flat_map(|line| line.split(is_gap)).filter(|word| !word.is_empty()).collect();
        for (position, word) in words.iter().enumerate() {
            let name = || {
                let name = words[position + 1..].iter().find(|word| !word.starts_with('-'))?;
                name.chars().all(|c| c.is_alphanumeric() || c == '_').then(|| name.to_string())
            };
            if SETTERS.contains(word) {
                self.set.extend(name());
            } else if EXTENDERS.contains(word) {
                self.extended.extend(name());
            } else if word.starts_with('/') {
                // Of `/apps/gcc/$version`, the folder before the variable is known.
                let known = word.split_once(['$', '[']).and_then(|(it, _)| it.rsplit_once('/'));
                self.paths.insert(known.map_or(*word, |(folder, _)| folder).into());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tcl_and_lua_give_names_and_paths() {
        let mut modules = Modules::default();
        let tcl = "#%Module\n# setenv NO 1\nset root /apps/a/v$version\nsetenv ${name}_X 1\n\
                   if {1} { setenv A $env(HOME)/a }\nappend-path -d \" \" B x\nprepend-path --delim=, C x";
        let lua = "-- setenv(\"NO\", 1)\npushenv('D', \"/apps/d\")\n\
                   prepend_path(\n  \"E\", pathJoin(root, \"bin\"))\nappend_path{\"F\", x, priority=1}";
        modules.read(tcl, "/home/u");
        modules.read(lua, "/home/u");
        assert_eq!(Vec::from_iter(modules.set), ["A", "D"]);
        assert_eq!(Vec::from_iter(modules.extended), ["B", "C", "E", "F"]);
        assert_eq!(modules.paths, ["/apps/a", "/apps/d", "/home/u/a"].map(PathBuf::from).into());
    }
}
