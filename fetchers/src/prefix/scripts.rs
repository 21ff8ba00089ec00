//! The programs that installers write for a package's entry points.

/// Older kernels read no more of a script's first line.
const MAX_SHEBANG: usize = 127;

/// The lines that make a script run with this Python.
pub(super) fn shebang(python: &str) -> String {
    if python.len() + 2 <= MAX_SHEBANG && !python.contains(char::is_whitespace) {
        return format!("#!{python}\n");
    }
    // The shell takes the second line for a command, and Python for a string.
    format!("#!/bin/sh\n'''exec' '{}' \"$0\" \"$@\"\n' '''\n", python.replace('\'', r"'\''"))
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
