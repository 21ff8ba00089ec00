//! Environment markers (PEP 508), as a `pylock.toml` has them.

use std::cmp::Ordering;

use super::target::Target;

const MAX_NESTING: usize = 64;

pub(super) struct Environment<'a> {
    pub(super) target: &'a Target,
    pub(super) groups: &'a [String],
}

impl Environment<'_> {
    /// Gives `None` for a marker that is not valid.
    pub(super) fn holds(&self, marker: &str) -> Option<bool> {
        let mut parser = Parser { environment: self, rest: marker };
        let verdict = parser.any(0)?;
        parser.rest.trim().is_empty().then_some(verdict)
    }
}

enum Operand<'a> {
    Text(String),
    Set(&'a [String]),
}

struct Parser<'a> {
    environment: &'a Environment<'a>,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn any(&mut self, depth: usize) -> Option<bool> {
        let mut verdict = self.all(depth)?;
        while self.eat("or") {
            verdict |= self.all(depth)?;
        }
        Some(verdict)
    }

    fn all(&mut self, depth: usize) -> Option<bool> {
        let mut verdict = self.comparison(depth)?;
        while self.eat("and") {
            verdict &= self.comparison(depth)?;
        }
        Some(verdict)
    }

    fn comparison(&mut self, depth: usize) -> Option<bool> {
        if depth < MAX_NESTING && self.eat("(") {
            return self.any(depth + 1).filter(|_| self.eat(")"));
        }
        let Operand::Text(left) = self.operand()? else { return None };
        let negated = self.eat("not");
        let operator = ["===", "==", "!=", "<=", ">=", "~=", "<", ">", "in"]
            .into_iter()
            .find(|operator| self.eat(operator))?;
        match (operator, self.operand()?) {
            ("in", Operand::Set(members)) => Some(members.contains(&left) != negated),
            ("in", Operand::Text(right)) => Some(right.contains(&left) != negated),
            (_, Operand::Text(right)) if !negated => Some(compare(&left, operator, &right)),
            _ => None,
        }
    }

    fn operand(&mut self) -> Option<Operand<'a>> {
        if let Some(quote) = ["'", "\""].into_iter().find(|quote| self.eat(quote)) {
            let text;
            (text, self.rest) = self.rest.split_once(quote)?;
            return Some(Operand::Text(text.into()));
        }
        let rest = self.rest.trim_start();
        let name;
        (name, self.rest) = rest.split_at(
            rest.find(|c: char| c != '_' && !c.is_ascii_lowercase()).unwrap_or(rest.len()),
        );
        match name {
            "extras" => Some(Operand::Set(&[])),
            "dependency_groups" => Some(Operand::Set(self.environment.groups)),
            "extra" => Some(Operand::Text(String::new())),
            _ => self
                .environment
                .target
                .markers()
                .into_iter()
                .find(|(known, _)| *known == name)
                .map(|(_, value)| Operand::Text(value)),
        }
    }
}

/// The release numbers of a version, without a suffix such as `rc1` or `.*`.
fn release(version: &str) -> Vec<u64> {
    let numbers = &version
        [..version.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(version.len())];
    numbers.split('.').map_while(|number| number.parse().ok()).collect()
}

pub(super) fn compare(left: &str, operator: &str, right: &str) -> bool {
    let (mut ours, mut theirs) = (release(left), release(right));
    let given = theirs.len();
    let order = if ours.is_empty() || theirs.is_empty() || operator == "===" {
        left.cmp(right)
    } else {
        let len = if right.ends_with(".*") { given } else { ours.len().max(given) };
        ours.resize(len, 0);
        theirs.resize(len, 0);
        ours.cmp(&theirs)
    };
    match operator {
        "<" => order.is_lt(),
        "<=" => order.is_le(),
        ">" => order.is_gt(),
        ">=" => order.is_ge(),
        "!=" => order.is_ne(),
        "~=" => {
            order.is_ge()
                && ours.iter().zip(&theirs).take(given.saturating_sub(1)).all(|(a, b)| a == b)
        }
        _ => order == Ordering::Equal,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PythonVersion;

    #[test]
    fn markers_are_evaluated_for_the_target() {
        let target = Target { python: PythonVersion::parse("3.10").unwrap(), glibc: 28 };
        let environment = Environment { target: &target, groups: &["default".into()] };
        for (marker, verdict) in [
            ("python_version > '3.9' and python_version < \"3.11\"", Some(true)),
            ("python_full_version == '3.10.*' and python_version ~= '3.8'", Some(true)),
            ("python_full_version ~= '3.9.1' or python_full_version >= '3.11.0a1'", Some(false)),
            ("os_name == 'posix' or sys_platform == 'win32' and os_name == 'nt'", Some(true)),
            ("(os_name == 'posix' or sys_platform == 'win32') and os_name == 'nt'", Some(false)),
            (
                "'default' in dependency_groups and 'gpu' not in extras and 'lin' in sys_platform",
                Some(true),
            ),
            ("pyton_version == '3'", None),
            ("(os_name == 'posix'", None),
        ] {
            assert_eq!(environment.holds(marker), verdict, "{marker}");
        }
    }
}
