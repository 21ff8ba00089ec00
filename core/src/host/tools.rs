//! Examines the host programs that a recipe declares as `tools`: which file each really is, what
//! identifies it in a cache key, and what a step must see to run it.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use mlb_store::{FileId, Tree};
use rayon::prelude::*;

use super::inode::Inode;
use super::installation::Installation;
use super::{Host, ask, file_name, is_program, names, paths_in, quoted, shims};
use crate::error::{Diagnostic, Result, Span};
use crate::sandbox::layout::{SYSTEM_PATH, TOOLS, is_system};
use crate::sandbox::{Mount, Source};

/// How many programs one wrapper script may bring along.
const MAX_PROGRAMS: usize = 16;
const MAX_VERSION: usize = 2000;

/// One executable file of a tool.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Program {
    /// The name that the program was found by.
    pub(crate) name: String,
    /// The path that a step runs the program from.
    pub(crate) path: PathBuf,
    pub(crate) content: FileId,
    pub(crate) installation: Installation,
    real: PathBuf,
    inode: Option<Inode>,
    /// The path by which a wrapper script calls the program, where that is not `path`.
    named_as: Option<PathBuf>,
    /// Whether steps find the program on their `PATH`.
    is_on_path: bool,
}

#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Tool {
    /// The name or path as the recipe writes it.
    pub(crate) declared: String,
    pub(crate) version: String,
    /// Where the tool was found, if that was in a venv. `programs` then has the venv's base Python.
    in_venv: Option<PathBuf>,
    /// The tool, then the programs that it runs if it is a script.
    pub(crate) programs: Vec<Program>,
}

/// Why a tool cannot be used. It holds only text, since a cluster's node sends it to the driver.
#[derive(Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{0}")]
pub(crate) struct ToolError(String);

impl ToolError {
    fn new(why: impl ToString) -> Self {
        Self(why.to_string())
    }
}

/// The examined tools, by the name that the recipe declares.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Toolbox(BTreeMap<String, Result<Tool, ToolError>>);

impl Toolbox {
    /// Examines the tools in parallel. An unusable one is no error yet: its step may run elsewhere.
    pub(crate) fn examine<'a>(
        declared: impl Iterator<Item = &'a str>,
        host: &Host,
        project: &Path,
    ) -> Self {
        let declared: HashSet<_> = declared.collect();
        if declared.is_empty() {
            return Self::default();
        }
        let finder =
            Finder { host, project, home: host.home().and_then(|home| home.canonicalize().ok()) };
        Self(declared.into_par_iter().map(|name| (name.into(), finder.tool(name))).collect())
    }

    pub(crate) fn has_examined(&self, declared: &str) -> bool {
        self.0.contains_key(declared)
    }

    pub(crate) fn error_of(&self, declared: &str) -> Option<&ToolError> {
        self.0.get(declared)?.as_ref().err()
    }

    /// Fails if the tool is unusable. `place`, such as " on the nodes", follows its name in the message.
    pub(crate) fn require(&self, name: &str, span: &Span, place: &str) -> Result<()> {
        self.error_of(name).map_or(Ok(()), |why| {
            Err(Diagnostic::new(
                format!("cannot use the tool `{name}`{place}: {why}"),
                "install it, put it on PATH, or give its whole path",
            )
            .at(span))
        })
    }

    pub(crate) fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.0.values().flatten()
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.tools().filter_map(|tool| {
            let (venv, base) = (tool.in_venv.as_ref()?.display(), tool.programs[0].path.display());
            Some(format!("{venv} belongs to a venv; steps get the Python behind it, {base}, and none of the venv's packages"))
        })
    }

    pub(crate) fn get(&self, declared: &str) -> Option<&Tool> {
        self.0.get(declared)?.as_ref().ok()
    }
}

struct Finder<'a> {
    host: &'a Host,
    project: &'a Path,
    home: Option<PathBuf>,
}

impl Finder<'_> {
    fn tool(&self, declared: &str) -> Result<Tool, ToolError> {
        let _span = tracing::debug_span!("examine a tool", tool = declared).entered();
        let found = if declared.contains('/') {
            Some(self.host.locate(declared, self.project))
                .filter(|path| is_program(path))
                .ok_or(ToolError::new("there is no executable file there"))?
        } else {
            self.by_name(declared).ok_or(ToolError::new("it is not on PATH"))?
        };
        let name = file_name(&found).to_owned();
        let found = shims::resolve(found, self.host, self.project).map_err(ToolError::new)?;
        let (in_venv, found) = match shims::base_of_venv(&found) {
            Some(base) => (Some(found), base),
            None => (None, found),
        };
        let mut programs = vec![self.program(name, &found, true)?];
        let mut next = 0;
        while let Some(helpers) = programs.get(next).map(|program| self.run_by(program)) {
            for helper in helpers {
                let is_same =
                    |known: &Program| known.name == helper.name && known.inode == helper.inode;
                if programs.len() < MAX_PROGRAMS && !programs.iter().any(is_same) {
                    programs.push(helper);
                }
            }
            next += 1;
        }
        let version = self.version(&programs[0], &found)?;
        Ok(Tool { declared: declared.into(), version, in_venv, programs })
    }

    fn by_name(&self, name: &str) -> Option<PathBuf> {
        self.host.on_path(name).find(|found| !shims::is_masquerade(found))
    }

    fn program(&self, name: String, found: &Path, is_on_path: bool) -> Result<Program, ToolError> {
        let real = fs_err::canonicalize(found).map_err(ToolError::new)?;
        let installation = Installation::of(&real, self.home.as_deref(), self.project);
        // A single file gets a path that is the same on every machine.
        let path = match installation.entry_point(found) {
            Some(path) => path,
            None if is_on_path => Path::new(TOOLS).join(&name),
            None => found.to_owned(),
        };
        let is_visible = is_system(found) || installation.contains(found);
        Ok(Program {
            name,
            content: mlb_store::hash_file(&real).map_err(ToolError::new)?,
            inode: Inode::of(&real),
            named_as: (!is_on_path && path != found && !is_visible).then(|| found.to_owned()),
            path,
            installation,
            real,
            is_on_path,
        })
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
        let is_shell = shebang
            .split_whitespace()
            .any(|word| ["sh", "bash", "dash"].contains(&file_name(Path::new(word))));
        let body = lines.filter(|line| is_shell && !line.trim_start().starts_with('#'));
        let words = [shebang]
            .into_iter()
            .chain(body)
            .flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'`;|&()=".contains(c)));
        let mut seen = HashSet::new();
        let program = |word: &str| {
            let (path, name) = (Path::new(word), file_name(Path::new(word)));
            if path.is_absolute()
                && is_program(path)
                && (names::is_compiler_or_python(name) || !is_system(&path.canonicalize().ok()?))
            {
                self.program(name.into(), path, false).ok()
            } else if word == name && names::is_compiler_or_python(name) {
                let found = shims::resolve(self.by_name(name)?, self.host, self.project).ok()?;
                self.program(name.into(), &found, true).ok()
            } else {
                self.program(name.into(), &beside(word)?, false).ok()
            }
        };
        words.filter(|word| seen.insert(*word)).filter_map(program).collect()
    }

    /// What `--version` prints, even an error: a tool without that flag is known by its content.
    fn version(&self, program: &Program, found: &Path) -> Result<String, ToolError> {
        let is_own_path = program.installation != Installation::SingleFile
            && file_name(&program.path) == program.name;
        let command_path = if is_own_path { &program.path } else { found };
        let ask_version = || {
            let folder = tempfile::tempdir()?;
            let mut command = self.host.command(command_path);
            ask(command.arg("--version").env("LC_ALL", "C").current_dir(&folder), true)
        };
        let (_, answer) = ask_version().map_err(|error| {
            ToolError::new(format!("`{} --version` failed: {error}", command_path.display()))
        })?;
        let answer = answer.replace(&*command_path.to_string_lossy(), &program.name);
        let is_long = answer.len() > MAX_VERSION;
        Ok(if is_long { FileId::of(answer.as_bytes()).to_string() } else { answer })
    }
}

impl Tool {
    pub(crate) fn is_compiler(&self) -> bool {
        self.programs.iter().any(|program| {
            names::is_compiler(&program.name) || names::is_compiler(file_name(&program.real))
        })
    }

    /// Whether the tree has a symlink to this tool, or a copy of a Python, which still needs its library.
    pub(crate) fn is_linked_from(&self, tree: &Tree) -> bool {
        let leads_here = |target: &Path| {
            let inode = Inode::of(target);
            self.programs.iter().any(|program| target == program.path || inode == program.inode)
        };
        let is_copied =
            |program: &Program| names::is_python(&program.name) && tree.has_file(program.content);
        tree.absolute_link_targets().into_iter().any(leads_here) || is_copied(&self.programs[0])
    }
}

impl Program {
    /// The mounts that make the program work inside a step.
    pub(crate) fn mounts(&self, has_system_path: bool) -> Vec<Mount> {
        let mut mounts: Vec<_> = self.installation.folders().iter().map(Mount::host).collect();
        if self.installation == Installation::SingleFile {
            mounts.push(Mount::new(&self.path, Source::Host(self.real.clone())));
        }
        mounts.extend(
            self.named_as.iter().map(|path| Mount::new(path, Source::Symlink(self.path.clone()))),
        );
        let launcher = Path::new(TOOLS).join(&self.name);
        if self.is_on_path
            && launcher != self.path
            && !(has_system_path && self.is_found_on_system_path())
        {
            // Python and nvcc look for their files beside the path that they were started by, so a
            // script starts them by that path. A program that acts by its name gets a symlink.
            mounts.push(if file_name(&self.path) == self.name || names::is_python(&self.name) {
                launch_script(launcher, &self.path)
            } else {
                Mount::new(launcher, Source::Symlink(self.path.clone()))
            });
        }
        mounts
    }

    /// Mounts that put the other names of a compiler or Python, from its own folder, on `PATH`.
    pub(crate) fn aliases(&self) -> Vec<Mount> {
        let has_folder = self.is_on_path && !self.installation.folders().is_empty();
        let siblings = self.path.parent().filter(|_| has_folder).into_iter().flat_map(paths_in);
        let same = siblings.filter(|path| {
            names::is_compiler_or_python(file_name(path)) && Inode::of(path) == self.inode
        });
        same.map(|path| launch_script(Path::new(TOOLS).join(file_name(&path)), &path)).collect()
    }

    fn is_found_on_system_path(&self) -> bool {
        let mut candidates =
            SYSTEM_PATH.split(':').map(|folder| Path::new(folder).join(&self.name));
        candidates.find(|path| is_program(path)).as_ref() == Some(&self.path)
    }
}

fn launch_script(at: PathBuf, program: &Path) -> Mount {
    Mount::program(at, format!("#!/bin/sh\nexec {} \"$@\"\n", quoted(&program.to_string_lossy())))
}
