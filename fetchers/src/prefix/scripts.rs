//! The programs that installers write for a package's entry points.

/// Older kernels read no more of a script's first line.
const MAX_SHEBANG: usize = 127;

fn fits_shebang(program: &str) -> bool {
    program.len() + 2 <= MAX_SHEBANG && !program.contains(char::is_whitespace)
}

/// The shell takes the second line for a command, and Python for a string.
fn through_shell(python: &str, argument: &str) -> String {
    let words = [python, argument].into_iter().filter(|word| !word.is_empty());
    let command = String::from_iter(words.map(|it| format!(" '{}'", it.replace('\'', r"'\''"))));
    format!("#!/bin/sh\n'''exec'{command} \"$0\" \"$@\"\n' '''\n")
}

/// The lines that make a script run with this Python.
pub(super) fn shebang(python: &str) -> String {
    if fits_shebang(python) { format!("#!{python}\n") } else { through_shell(python, "") }
}

/// The same for a command in a prefix, such as `/bin/perl -w`. As with conda, a program other than
/// Python is taken from `PATH` if its path does not fit.
pub(super) fn shebang_in(prefix: &str, command: &str) -> String {
    let (program, argument) = command.split_once(' ').unwrap_or((command, ""));
    match (format!("{prefix}{program}"), program.rsplit('/').next().unwrap_or(program)) {
        (path, _) if fits_shebang(&format!("{path}{argument}")) => format!("#!{prefix}{command}\n"),
        (path, name) if name.starts_with("python") => through_shell(&path, argument),
        (_, name) => format!("#!/usr/bin/env -S {name} {argument}\n"),
    }
}

/// The name and text of the script for a line such as `pip = pip.main:run [extra]`.
pub(super) fn entry_point(line: &str, python: &str) -> Option<(String, String)> {
    let (name, target) = line.split_once('=')?;
    let (module, function) = target.split('[').next()?.split_once(':')?;
    let [name, module, function] = [name, module, function].map(str::trim);
    let is_dotted = |path: &str| {
        path.split('.')
            .all(|it| !it.is_empty() && it.chars().all(|c| c.is_alphanumeric() || c == '_'))
    };
    let is_name = !matches!(name, "" | "." | "..") && !name.contains('/');
    (is_name && is_dotted(module) && is_dotted(function)).then_some(())?;
    let (start, top) = (shebang(python), function.split('.').next()?);
    let script = format!(
        "{start}import sys\nfrom {module} import {top}\nif __name__ == '__main__':\n    sys.exit({function}())\n"
    );
    Some((name.into(), script))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_point_stays_in_bin_and_holds_no_code() {
        let (name, script) =
            entry_point("a-b = pkg.cli : App.run [fast]", "/e/bin/python").unwrap();
        assert_eq!(name, "a-b");
        assert!(script.contains("from pkg.cli import App\n") && script.contains("exit(App.run())"));
        for line in ["../a = m:f", "a = m", "a = m;x:f", "= m:f"] {
            assert_eq!(entry_point(line, "/python"), None, "{line}");
        }
    }
}
