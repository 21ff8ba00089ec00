//! Finds a declared tool on the host: its real file, the programs that it runs, and all that they need.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::inode::Inode;
use super::installation::{Installation, Private};
use super::linkage::Linkage;
use super::program::Program;
use super::siblings::{Loader, Siblings};
use super::tool::{Tool, ToolError};
use super::tool_env::ToolEnv;
use super::{Host, file_name, is_program, names, paths_in, shims};
use crate::sandbox::layout::{SYSTEM_PATH, TOOLS, is_system};

/// How many programs one wrapper script may bring along.
const MAX_PROGRAMS: usize = 16;

/// How a step comes to run a program.
#[derive(Clone, Copy, PartialEq)]
enum Call {
    ByName,
    /// A wrapper script has the program's absolute path.
    ByPath,
    /// The recipe has the program's absolute path.
    Both,
}

pub(super) struct Finder<'a> {
    host: &'a Host,
    private: Private<'a>,
    loader: &'a Loader<'a>,
    /// What the loaded modules give to every tool outside the system's folders.
    of_modules: OnceLock<(Siblings<'a>, ToolEnv)>,
}

impl<'a> Finder<'a> {
    pub(super) fn new(host: &'a Host, private: Private<'a>, loader: &'a Loader<'a>) -> Self {
        Self { host, private, loader, of_modules: OnceLock::new() }
    }

    pub(super) fn tool(&self, declared: &str) -> Result<Tool, ToolError> {
        let _span = tracing::debug_span!("examine a tool", tool = declared).entered();
        let located = if declared.contains('/') {
            Some(self.host.locate(declared, self.private.project))
                .filter(|path| is_program(path))
                .ok_or(ToolError::new("there is no executable file there"))?
        } else {
            self.by_name(declared).ok_or(ToolError::new("it is not on PATH"))?
        };
        let found = self.behind_shim(located.clone())?;
        let (in_venv, found) = match shims::base_of_venv(&found) {
            Some(base) => (Some(found), base),
            None => (None, found),
        };
        let call = if declared.starts_with('/') { Call::Both } else { Call::ByName };
        let programs = self.with_helpers(self.program(file_name(&located), &found, call)?);

        let is_of_system = programs.iter().all(|it| it.installation == Installation::System);
        let (mut siblings, mut env) = if is_of_system {
            (Siblings::new(self.private, self.loader), ToolEnv::default())
        } else {
            self.with_modules()
        };
        programs.iter().for_each(|program| program.show_needs(&mut siblings));
        if call == Call::Both && found == located {
            siblings.show_links_of(&located);
        } else if call == Call::Both {
            // A shim would not work in a step, so a link to the real program takes its place.
            let folder = located.parent().unwrap_or(&located);
            let real = fs_err::canonicalize(folder).map_err(ToolError::new)?;
            siblings.show_links_of(folder);
            siblings.visible.links.insert(real.join(&programs[0].name), programs[0].path.clone());
        }
        siblings.follow_views();
        if !is_of_system {
            env.add_locations(&self.host.env, &mut siblings);
        }
        Ok(Tool {
            declared: declared.into(),
            in_venv,
            programs,
            visible: siblings.visible.without_repeats(),
            env,
            is_cut_short: siblings.is_cut_short,
        })
    }

    fn with_modules(&self) -> (Siblings<'a>, ToolEnv) {
        let (siblings, env) = self.of_modules.get_or_init(|| {
            let mut siblings = Siblings::new(self.private, self.loader);
            let env = ToolEnv::of_modules(&self.host.env, self.private, &mut siblings);
            (siblings, env)
        });
        (siblings.branch(), env.clone())
    }

    fn by_name(&self, name: &str) -> Option<PathBuf> {
        self.host.on_path(name).find(|found| !shims::is_masquerade(found))
    }

    fn behind_shim(&self, found: PathBuf) -> Result<PathBuf, ToolError> {
        shims::resolve(found, self.host, self.private.project).map_err(ToolError::new)
    }

    fn program(&self, name: &str, found: &Path, call: Call) -> Result<Program, ToolError> {
        let real = fs_err::canonicalize(found).map_err(ToolError::new)?;
        let installation = Installation::of_program(&real, self.private);
        let needs_own_folder = || {
            Linkage::of(&real).zip(real.parent()).is_some_and(|(it, folder)| it.depends_on(folder))
        };
        // Where it can, a single file gets a path that is the same on every machine.
        let path = match installation.entry_point(found) {
            Some(path) => path,
            None if call == Call::ByName && !needs_own_folder() => Path::new(TOOLS).join(name),
            None => real.clone(),
        };
        let content = (installation == Installation::SingleFile)
            .then(|| mlb_store::hash_file(&real).map_err(ToolError::new));
        let (inode, is_on_path) = (Inode::of(&real), call != Call::ByPath);
        let has_folder = is_on_path && !installation.folders().is_empty();
        let beside = path.parent().filter(|_| has_folder).into_iter().flat_map(paths_in);
        let aliases = beside
            .filter(|path| {
                names::is_compiler_or_python(file_name(path)) && Inode::of(path) == inode
            })
            .map(|path| file_name(&path).to_owned());
        let mut usual = SYSTEM_PATH.split(':').map(|folder| Path::new(folder).join(name));
        Ok(Program {
            name: name.into(),
            content: content.transpose()?,
            aliases: aliases.collect(),
            is_on_system_path: usual.find(|path| is_program(path)).as_ref() == Some(&path),
            found: found.to_owned(),
            path,
            installation,
            real,
            inode,
            is_on_path,
        })
    }

    fn with_helpers(&self, tool: Program) -> Vec<Program> {
        let mut programs = vec![tool];
        let mut next = 0;
        while let Some(helpers) = programs.get(next).map(|program| self.run_by(program)) {
            for helper in helpers {
                let is_same = |known: &Program| {
                    known.name == helper.name
                        && known.inode == helper.inode
                        && known.is_on_path == helper.is_on_path
                };
                if programs.len() < MAX_PROGRAMS && !programs.iter().any(is_same) {
                    programs.push(helper);
                }
            }
            next += 1;
        }
        programs
    }

    /// The programs that a wrapper script runs: its interpreter and, for a shell script, the
    /// compilers and the files of its own installation that it names. A binary has none.
    fn run_by(&self, wrapper: &Program) -> Vec<Program> {
        let script = shims::script_text(&wrapper.real).unwrap_or_default();
        // Finds the file in a word like `$(dirname "$0")/../libexec/real` or `$prefix/lib/real`.
        let beside = |word: &str| {
            let tail = &word[word.rfind('}').unwrap_or(0)..];
            let (_, relative) = tail.split_once('/')?;
            let folders = wrapper.real.ancestors().skip(1).take(2);
            let mut candidates =
                folders.filter_map(|folder| folder.join(relative).canonicalize().ok());
            candidates.find(|path| path.is_file() && wrapper.installation.contains(path))
        };
        let mut lines = script.lines();
        let shebang = lines.next().unwrap_or_default().trim_start_matches("#!");
        let is_shell_name =
            |word: &str| ["sh", "bash", "dash"].contains(&file_name(Path::new(word)));
        let is_shell = shebang.split_whitespace().any(is_shell_name);
        // `env` looks for the interpreter on `PATH`. A shell is always there.
        let after_env = (shebang.split_whitespace().skip_while(|word| !word.ends_with("/env")))
            .find(|word| !word.contains(['/', '=']) && !word.starts_with('-'))
            .filter(|_| !is_shell);
        let body = lines.filter(|line| is_shell && !line.trim_start().starts_with('#'));
        let words = [shebang]
            .into_iter()
            .chain(body)
            .flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'`;|&()=".contains(c)));
        let mut seen = HashSet::new();
        let program = |word: &str| {
            let (path, name) = (Path::new(word), file_name(Path::new(word)));
            let is_well_known = names::is_compiler_or_python(name);
            if path.is_absolute()
                && is_program(path)
                && (is_well_known || !is_system(path) || !is_system(&path.canonicalize().ok()?))
            {
                self.program(name, path, Call::ByPath).ok()
            } else if word == name && (is_well_known || after_env == Some(word)) {
                self.program(name, &self.behind_shim(self.by_name(name)?).ok()?, Call::ByName).ok()
            } else {
                self.program(name, &beside(word)?, Call::ByPath).ok()
            }
        };
        words.filter(|word| seen.insert(*word)).filter_map(program).collect()
    }
}
