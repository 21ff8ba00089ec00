//! What can be read from `setup.py` and `setup.cfg` without running them.

use super::survey::Survey;
use crate::error::Result;

/// Modules that a `setup.py` may import without declaring them, and the packages that hold them.
const BUILD_IMPORTS: [(&str, &str); 6] = [
    ("Cython", "cython"),
    ("numpy", "numpy"),
    ("pybind11", "pybind11"),
    ("setuptools_rust", "setuptools-rust"),
    ("skbuild", "scikit-build"),
    ("torch", "torch"),
];

pub(super) struct Setup {
    /// The text of `setup.py`, without its comment lines.
    pub(super) script: String,
    config: String,
}

impl Setup {
    pub(super) fn read(survey: &Survey) -> Result<Self> {
        let read = |file| -> Result<String> {
            let text = survey.text_of(file)?;
            let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
            Ok(lines.collect::<Vec<_>>().join("\n"))
        };
        Ok(Self { script: read("setup.py")?, config: read("setup.cfg")? })
    }

    pub(super) fn imported_packages(&self) -> impl Iterator<Item = &'static str> {
        let imports = |module: &str| {
            self.script.lines().any(|line| {
                let mut words =
                    line.split([' ', '\t', '.', ',', ';']).filter(|word| !word.is_empty());
                match words.next() {
                    Some("from") => words.next() == Some(module),
                    Some("import") => words.any(|word| word == module),
                    _ => false,
                }
            })
        };
        BUILD_IMPORTS.into_iter().filter(move |(module, _)| imports(module)).map(|(_, name)| name)
    }

    /// The lines of a list such as `install_requires`, or `None` if the script computes it.
    pub(super) fn requirements(&self, key: &str) -> Option<Vec<String>> {
        let mut mentions = self.script.split(key).skip(1);
        let Some(after) = mentions.next() else {
            return (!self.script.contains("setup(**")).then(|| self.configured(key));
        };
        let (list, rest) = literal_list(after.trim_start().strip_prefix('=')?)?;
        let is_whole_argument = rest.trim_start().starts_with([',', ')']);
        (is_whole_argument && mentions.next().is_none()).then_some(list)
    }

    /// The value of `python_requires`, if it is written out.
    pub(super) fn python_range(&self) -> Option<String> {
        let in_script = || {
            let value =
                self.script.split_once("python_requires")?.1.trim_start().strip_prefix('=')?;
            Some(
                value.trim_start().strip_prefix(['"', '\''])?.split(['"', '\'']).next()?.to_owned(),
            )
        };
        in_script().or_else(|| self.configured("python_requires").into_iter().next())
    }

    fn configured(&self, key: &str) -> Vec<String> {
        let value_in = |line: &str| {
            Some(line.strip_prefix(key)?.trim_start().strip_prefix(['=', ':'])?.trim().to_owned())
        };
        let mut lines = self.config.lines();
        let first = lines.find_map(value_in).unwrap_or_default();
        if let Some(files) = first.strip_prefix("file:") {
            return files.split(',').map(|file| format!("-r {}", file.trim())).collect();
        }
        let further = lines.take_while(|line| line.is_empty() || line.starts_with([' ', '\t']));
        let all = first.split(';').chain(further).map(str::trim);
        all.filter(|line| !line.is_empty()).map(String::from).collect()
    }
}

/// Parses a Python list of plain strings, and gives it with the text that follows it.
fn literal_list(text: &str) -> Option<(Vec<String>, &str)> {
    let mut rest = text.trim_start().strip_prefix('[')?;
    let (mut items, mut is_separated) = (Vec::new(), true);
    loop {
        let mut characters = rest.trim_start().chars();
        let (first, after) = (characters.next()?, characters.as_str());
        rest = match first {
            ']' => return Some((items, after)),
            '#' => after.split_once('\n')?.1,
            ',' => {
                is_separated = true;
                after
            }
            '"' | '\'' if is_separated => {
                let (item, after) =
                    after.split_once(first).filter(|(item, _)| !item.contains('\\'))?;
                items.push(item.to_owned());
                is_separated = false;
                after
            }
            _ => return None,
        };
    }
}
