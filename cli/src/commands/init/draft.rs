//! Writes a recipe's TOML, with comments. Text from the user's files enters only as quoted values.

const WIDTH: usize = 100;

#[derive(Default)]
pub(super) struct Draft {
    pub(super) text: String,
}

/// A TOML string, with `${{` escaped so that mlb does not read it as an expression.
fn quoted(text: &str) -> String {
    toml::Value::from(text.replace("${{", "${{ '${{' }}")).to_string()
}

impl Draft {
    pub(super) fn line(&mut self, line: &str) -> &mut Self {
        self.text.extend([line, "\n"]);
        self
    }

    pub(super) fn comment(&mut self, comment: &'static str) -> &mut Self {
        self.text.extend(comment.lines().map(|line| format!("# {}\n", line.trim_start())));
        self
    }

    pub(super) fn section(&mut self, kind: &str, name: &str, comment: &'static str) -> &mut Self {
        self.line("").comment(comment).line(&format!("[{kind}.{name}]"))
    }

    pub(super) fn value(&mut self, key: &str, text: &str) -> &mut Self {
        self.line(&format!("{key} = {}", quoted(text)))
    }

    /// Writes a list of strings, or nothing if it is empty.
    pub(super) fn list(&mut self, key: &str, items: &[impl AsRef<str>]) -> &mut Self {
        let items: Vec<_> = items.iter().map(|item| quoted(item.as_ref())).collect();
        let on_one_line = format!("{key} = [{}]", items.join(", "));
        match on_one_line.len() {
            _ if items.is_empty() => self,
            ..=WIDTH => self.line(&on_one_line),
            _ => self.line(&format!("{key} = [\n    {},\n]", items.join(",\n    "))),
        }
    }

    /// Like `list`, and an empty one is written too.
    pub(super) fn any_list(&mut self, key: &str, items: &[String]) -> &mut Self {
        if items.is_empty() { self.line(&format!("{key} = []")) } else { self.list(key, items) }
    }

    /// Writes a list of names as a comment, for the user to choose from.
    pub(super) fn choices(&mut self, key: &str, names: &[String]) -> &mut Self {
        let plain = names.iter().filter(|name| !name.contains(char::is_control));
        match Vec::from_iter(plain.map(|name| quoted(name))).join(", ") {
            list if list.is_empty() => self,
            list => self.line(&format!("# {key} = [{list}]")),
        }
    }

    pub(super) fn script(&mut self, key: &str, script: &str) -> &mut Self {
        match script.contains(['\n', '\'']) {
            true => self.line(&format!("{key} = '''\n{script}\n'''")),
            false => self.line(&format!("{key} = '{script}'")),
        }
    }

    pub(super) fn run(&mut self, script: &str) -> &mut Self {
        self.script("run", script)
    }
}
