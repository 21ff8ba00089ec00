//! Splits a Dockerfile's arguments into words, and handles the quotes and variables in them.

use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use mlb_fetchers::Wildcard;

/// A placeholder for a variable of the base image, while that image is not yet fetched.
pub(crate) const UNKNOWN: &str = "\u{10fffd}";
/// Linux refuses a variable or argument that is longer than this.
const MAX_WORD: usize = 128 << 10;
const MAX_NESTING: usize = 32;
/// `${v/pattern/text}` tries its pattern on every part of the value, so both must be small.
const MAX_EDITED: usize = 1024;
const MAX_PATTERN: usize = 100;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ExpandError {
    #[error("a closing `{0}` is missing")]
    Unclosed(char),
    #[error("this expands to over {} KiB", MAX_WORD >> 10)]
    TooLong,
    #[error("`${{` needs a variable's name")]
    NoName,
    #[error("variables nest too deeply here")]
    TooDeep,
    #[error("Docker has no such change to `${{{0}}}`")]
    UnknownModifier(String),
    #[error("`{0}` is not set")]
    Unset(String),
    /// `${NAME:?message}` found no value.
    #[error("`{0}`: {1}")]
    Required(String, String),
    #[error("a pattern may have {MAX_PATTERN} bytes, and the value that it changes {MAX_EDITED}")]
    PatternTooLong,
    #[error("{0}")]
    BadPattern(String),
}

/// Splits at white space outside quotes, and leaves each word as it is written.
pub(super) fn split(text: &str, escape: char) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let (mut quote, mut is_escaped) = (None, false);
        let end = rest.find(|next: char| {
            match (std::mem::take(&mut is_escaped), quote) {
                (true, _) => {}
                (_, Some(open)) if next == open => quote = None,
                (_, None | Some('"')) if next == escape => is_escaped = true,
                (_, None) if matches!(next, '"' | '\'') => quote = Some(next),
                (_, None) => return next.is_whitespace(),
                _ => {}
            }
            false
        });
        let word;
        (word, rest) = rest.split_at(end.unwrap_or(rest.len()));
        (!word.is_empty()).then_some(word)
    })
}

/// Takes quotes and escapes away, and expands nothing.
pub(super) fn unquoted(word: &str, escape: char) -> String {
    let (mut text, mut quote, mut rest) = (String::new(), None, word.chars());
    while let Some(next) = rest.next() {
        match quote {
            Some(open) if next == open => quote = None,
            None if matches!(next, '"' | '\'') => quote = Some(next),
            _ if next == escape => text.extend(rest.next()),
            _ => text.push(next),
        }
    }
    text
}

#[derive(Clone, Copy)]
pub(crate) struct Expander<'a> {
    pub(crate) escape: char,
    /// False in a heredoc, where quotes are ordinary text.
    pub(crate) reads_quotes: bool,
    pub(crate) value_of: &'a dyn Fn(&str) -> Option<String>,
}

type Rest<'a> = Peekable<Chars<'a>>;

/// How to read a part of a word: up to which character, and whether escapes stay, as in a pattern.
#[derive(Clone, Copy)]
struct Part {
    end: Option<char>,
    is_pattern: bool,
    depth: usize,
}

impl Expander<'_> {
    pub(crate) fn expand(&self, word: &str) -> Result<String, ExpandError> {
        self.part(&mut word.chars().peekable(), Part { end: None, is_pattern: false, depth: 0 })
    }

    fn part(&self, rest: &mut Rest, part: Part) -> Result<String, ExpandError> {
        let (mut text, mut quote) = (String::new(), None);
        loop {
            let Some(next) = rest.next() else {
                let open = quote.or(part.end);
                return open.map_or(Ok(text), |open| Err(ExpandError::Unclosed(open)));
            };
            match quote {
                Some(open) if next == open => quote = None,
                Some('\'') => text.push(next),
                None if Some(next) == part.end => return Ok(text),
                None if self.reads_quotes && matches!(next, '"' | '\'') => quote = Some(next),
                None if next == self.escape => {
                    text.extend(part.is_pattern.then_some('\\').into_iter().chain(rest.next()));
                }
                Some(_) if next == self.escape => {
                    text.push(
                        rest.next_if(|after| ['"', '$', next].contains(after)).unwrap_or(next),
                    );
                }
                _ if next == '$' => {
                    text += &self.variable(rest, part.depth + 1)?;
                    if text.len() > MAX_WORD {
                        return Err(ExpandError::TooLong);
                    }
                }
                _ => text.push(next),
            }
        }
    }

    /// Expands the variable that follows a `$`.
    fn variable(&self, rest: &mut Rest, depth: usize) -> Result<String, ExpandError> {
        let is_braced = rest.next_if_eq(&'{').is_some();
        let name = name(rest);
        let value = (self.value_of)(&name);
        match (is_braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default()),
            (true, true) => return Err(ExpandError::NoName),
            (true, false) if depth > MAX_NESTING => return Err(ExpandError::TooDeep),
            (true, false) => {}
        }
        let minds_empty = rest.next_if_eq(&':').is_some();
        let modifier = rest.next().ok_or(ExpandError::Unclosed('}'))?;
        let is_twice = "#%/".contains(modifier) && rest.next_if_eq(&modifier).is_some();
        let mut until =
            |end, is_pattern| self.part(rest, Part { end: Some(end), is_pattern, depth });
        let (pattern, word) = match (modifier, minds_empty) {
            ('}', false) => return Ok(value.unwrap_or_default()),
            ('-' | '+' | '?', _) => (String::new(), until('}', false)?),
            ('#' | '%', false) => (until('}', true)?, String::new()),
            ('/', false) => (until('/', true)?, until('}', false)?),
            _ => return Err(ExpandError::UnknownModifier(name)),
        };
        let value = value.filter(|value| !(minds_empty && value.is_empty()));
        Ok(match (modifier, value) {
            (_, Some(value)) if value.contains(UNKNOWN) || pattern.contains(UNKNOWN) => {
                UNKNOWN.into()
            }
            ('-' | '?', Some(value)) => value,
            ('-', None) | ('+', Some(_)) => word,
            ('?', None) if word.is_empty() => return Err(ExpandError::Unset(name)),
            ('?', None) => return Err(ExpandError::Required(name, word)),
            (_, None) => String::new(),
            (_, Some(value)) => edit(&value, modifier, is_twice, &pattern, &word)?,
        })
    }
}

fn name(rest: &mut Rest) -> String {
    let mut take = |fits: fn(char) -> bool| -> String {
        std::iter::from_fn(|| rest.next_if(|next| fits(*next))).collect()
    };
    let digits = take(|next| next.is_ascii_digit());
    let word =
        if digits.is_empty() { take(|next| next.is_alphanumeric() || next == '_') } else { digits };
    let special = rest.next_if(|next| word.is_empty() && "@*#?-$!".contains(*next));
    special.map_or(word, String::from)
}

/// Applies a shell-style modifier: `#` removes a prefix, `%` a suffix, and `/` replaces a match. When
/// doubled, they remove the longest match or replace every match.
fn edit(
    value: &str,
    modifier: char,
    is_twice: bool,
    pattern: &str,
    with: &str,
) -> Result<String, ExpandError> {
    if value.len() > MAX_EDITED || pattern.len() > MAX_PATTERN {
        return Err(ExpandError::PatternTooLong);
    }
    // `Wildcard` matches paths. Here `/` and `[` are ordinary characters, so they are disguised.
    let flat = |text: &str| text.replace('/', "\0");
    let wildcard = Wildcard::new(&flat(pattern).replace("\\[", "[").replace('[', "\\["))
        .map_err(|why| ExpandError::BadPattern(why.to_string()))?;
    let fits = |text: &str| wildcard.matches(Path::new(&flat(text)));
    let cuts: Vec<_> = (0..=value.len()).filter(|at| value.is_char_boundary(*at)).collect();
    let pick = |mut cuts: Vec<&usize>, last: bool| {
        if last { cuts.pop() } else { cuts.first().copied() }.copied()
    };
    Ok(match modifier {
        '#' => pick(cuts.iter().filter(|at| fits(&value[..**at])).collect(), is_twice)
            .map_or(value, |at| &value[at..])
            .into(),
        '%' => pick(cuts.iter().filter(|at| fits(&value[**at..])).collect(), !is_twice)
            .map_or(value, |at| &value[..at])
            .into(),
        _ => {
            let (mut edited, mut done) = (String::new(), 0);
            for &start in &cuts {
                let is_due = start >= done && (is_twice || done == 0);
                let len = is_due.then(|| wildcard.longest_start(&flat(&value[start..]), |_| true));
                if let Some(len @ 1..) = len.flatten() {
                    edited.extend([&value[done..start], with]);
                    done = start + len;
                }
            }
            edited + &value[done..]
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_expand_by_dockers_rules() {
        let value_of = |name: &str| match name {
            "v" => Some("3.11.2".into()),
            "p" => Some("/a/b/ç".into()),
            "empty" => Some(String::new()),
            _ => None,
        };
        let expander = Expander { escape: '\\', reads_quotes: true, value_of: &value_of };
        for (word, expected) in [
            (r#"$v '$v' "$v\"\n" \$v $ $none."#, r#"3.11.2 $v 3.11.2"\n $v $ ."#),
            ("${empty:-a}${empty-b}${none-c}${v:+d}${empty:+e}${empty+f}", "acdf"),
            ("${none:-${v}x}", "3.11.2x"),
            ("${v%.*} ${v%%.*} ${v#*.} ${p##*/}", "3.11 3 11.2 ç"),
            (r"${v/./} ${v//./_} ${p//\//-} ${v/1*/x}", "311.2 3_11_2 -a-b-ç 3.x"),
        ] {
            assert_eq!(expander.expand(word).unwrap(), expected, "{word}");
        }
        let deep = "${a:-".repeat(10_000);
        for bad in ["${v", "'a", "${}", "${v:1}", "${none:?needed}", &deep] {
            assert!(expander.expand(bad).is_err(), "{bad:.20}");
        }
    }
}
