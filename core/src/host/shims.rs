//! Finds the real program behind a version manager's shim, a compiler cache's link or a venv.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::inode::Inode;
use super::{Host, ask, field, file_name, is_program, names, paths_in};

const MAX_SCRIPT: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("{} is a shim, and its version manager has no `{}` selected here", .0.display(), file_name(.0))]
pub(super) struct UnresolvedShim(PathBuf);

/// The start of a program's text, if it is a script.
pub(super) fn script_text(program: &Path) -> Option<String> {
    let mut file = std::fs::File::open(program).ok()?;
    let mut bytes = vec![0; 2];
    file.read_exact(&mut bytes).ok().filter(|()| bytes == b"#!")?;
    file.take(MAX_SCRIPT).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Whether `found` is named like a compiler but links to a compiler cache, such as ccache.
pub(super) fn is_masquerade(found: &Path) -> bool {
    let real = found.canonicalize().unwrap_or_default();
    ["ccache", "sccache", "distcc", "icecc"].contains(&file_name(&real))
        && names::is_compiler(file_name(found))
}

/// The program that `found` would run in the project's folder: itself, unless it is a shim.
pub(super) fn resolve(
    found: PathBuf,
    host: &Host,
    project: &Path,
) -> Result<PathBuf, UnresolvedShim> {
    let name = file_name(&found);
    let script = script_text(&found);
    let mut question = if let Some(manager) = manager(&found, script.as_deref()) {
        let mut command = host.command(manager);
        command.args(["which", name]);
        // A shim tells its manager where the root is, as in `export PYENV_ROOT="..."`.
        let lines = script.iter().flat_map(|text| text.lines());
        let exports = lines.filter_map(|line| line.strip_prefix("export ")?.split_once('='));
        for (name, value) in exports.filter(|(_, value)| !value.contains('$')) {
            command.env(name, value.trim_matches('"'));
        }
        command
    } else if script.is_some()
        && names::is_python(name)
        && found.parent().is_some_and(|folder| folder.ends_with("shims"))
    {
        let mut command = host.command(&found);
        command.args(["-c", "import sys; print(sys.executable)"]);
        command
    } else {
        return Ok(found);
    };
    match ask(question.current_dir(project), false) {
        Ok((true, answer)) if is_program(Path::new(&answer)) => Ok(answer.into()),
        _ => Err(UnresolvedShim(found)),
    }
}

/// The Python that a venv was made from, if `found` is in a venv. Steps get that one, since the
/// venv's packages are the user's own and its path differs between machines.
pub(super) fn base_of_venv(found: &Path) -> Option<PathBuf> {
    let config =
        mlb_store::read_text(&found.parent()?.parent()?.join("pyvenv.cfg"), MAX_SCRIPT).ok()?;
    let home = field(&config, "home", '=').filter(|_| names::is_python(file_name(found)))?;
    let real = found.canonicalize().ok()?;
    let same_content =
        |path: &PathBuf| mlb_store::hash_file(path).ok() == mlb_store::hash_file(&real).ok();
    let pythons = paths_in(home).filter(|path| names::is_python(file_name(path)));
    let pythons = pythons.filter_map(|path| path.canonicalize().ok());
    let named_alike = Some(Path::new(home).join(file_name(found)));
    named_alike.into_iter().chain(pythons).find(same_content)
}

/// The version manager that can say what a shim runs.
fn manager(found: &Path, script: Option<&str>) -> Option<PathBuf> {
    let name = file_name(found);
    match script {
        // pyenv, rbenv and asdf end their shims with `exec MANAGER exec ...`.
        Some(script) => {
            let command = script.lines().rev().find_map(|line| line.strip_prefix("exec "))?;
            let (manager, _) = command.split_once(" exec ")?;
            found.parent()?.ends_with("shims").then(|| manager.trim_matches('"').into())
        }
        // The shims of mise and rustup are links to the manager itself.
        None => {
            let real = found.canonicalize().ok()?;
            let rustup = found.with_file_name("rustup");
            if file_name(&real) == "mise" && name != "mise" {
                Some(real)
            } else {
                (name != "rustup" && Inode::of(&rustup)? == Inode::of(found)?).then_some(rustup)
            }
        }
    }
}
