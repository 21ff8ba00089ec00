//! The single values in a secret that has several: `.netrc`, `.env`, INI, TOML, YAML, JSON, XML, `.npmrc`,
//! `.pgpass` and PEM. No format is detected: each reading is tried, and the redactor judges what they give.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::rule::{is_distinctive, is_setting_name};

/// The name for a part of a value. It says neither that the part is a secret nor that it is none.
const PART: &str = "part";

/// Gives each value with its name, which is empty where it has none.
pub(super) fn values_in(text: &str) -> Vec<(String, String)> {
    let text = &crate::decode_text(text.as_bytes(), u64::MAX).unwrap_or_default();
    let mut values = Vec::new();
    match serde_json::from_str(text) {
        Ok(json @ (Value::Object(_) | Value::Array(_))) => of_json("", &json, &mut values),
        _ => {
            of_words(text, &mut values);
            of_tags(text, &mut values);
            // YAML may put a value on the line below its name.
            let blocks = [": >-\n", ": |-\n", ": >\n", ": |\n"].iter();
            let text = blocks.fold(text.replace('\r', ""), |text, mark| text.replace(mark, ": "));
            text.lines().for_each(|line| of_line(line.trim(), &mut values));
        }
    }
    // A value may be a list, or follow a scheme such as `Bearer`.
    let parts = values
        .iter()
        .filter(|(name, _)| !name.is_empty() && !is_setting_name(name))
        .flat_map(|(_, value)| {
            let parts = value.split([' ', '\t', ';', ',']).filter(move |part| part != value);
            parts.filter(|part| is_distinctive(part)).map(|part| (PART.into(), part.into()))
        });
    values.extend(Vec::from_iter(parts));
    // Docker and npm keep `user:password` in base64.
    let decoded =
        values.iter().filter(|(name, _)| name.ends_with("auth")).filter_map(|(_, value)| {
            let login = String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()?;
            Some(("password".to_owned(), login.split_once(':')?.1.to_owned()))
        });
    let decoded: Vec<_> = decoded.collect();
    [values, decoded].concat()
}

/// A login as an `Authorization` header has it, which `curl -v` prints.
pub(super) fn basic_auth(user: &str, password: &str) -> String {
    BASE64_STANDARD.encode(format!("{user}:{password}"))
}

/// A secret as it stands in a URL, and in the middle of base64 at each of the three offsets.
pub(super) fn encodings(secret: &str) -> Vec<String> {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    let in_base64 = (0..3).filter_map(|skipped| {
        let rest = secret.as_bytes().get(skipped..)?;
        Some(BASE64_STANDARD.encode(&rest[..rest.len() / 3 * 3])).filter(|text| text.len() >= 12)
    });
    in_base64.chain([utf8_percent_encode(secret, ESCAPED).to_string()]).collect()
}

fn of_json(name: &str, json: &Value, values: &mut Vec<(String, String)>) {
    match json {
        Value::Object(members) => {
            members.iter().for_each(|(name, json)| of_json(name, json, values))
        }
        Value::Array(items) => items.iter().for_each(|item| of_json(name, item, values)),
        Value::String(text) if text.contains('\n') => {
            text.lines().for_each(|line| values.push((String::new(), line.into())));
        }
        Value::String(text) => {
            values.push((name.into(), text.clone()));
            of_pairs(text, values);
        }
        _ => {}
    }
}

/// The text between the quotes that `text` starts with, without its escapes.
fn quoted(text: &str) -> Option<String> {
    let mut characters = text.chars();
    let quote = characters.next().filter(|first| "\"'".contains(*first))?;
    let mut inside = String::new();
    loop {
        match characters.next()? {
            '\\' if quote == '"' => inside.extend(characters.next()),
            last if last == quote => return Some(inside),
            other => inside.push(other),
        }
    }
}

/// `.netrc` has pairs of words, on any lines.
fn of_words(text: &str, values: &mut Vec<(String, String)>) {
    let (mut rest, mut user, mut keyword) = (text.trim_start(), String::new(), "");
    while let Some(word) = rest.split_whitespace().next() {
        let value = || quoted(rest).unwrap_or(word.into());
        let line = || text[..text.len() - rest.len()].rsplit('\n').next().unwrap_or_default();
        match keyword {
            "login" => user = value(),
            "password" | "account" if !line().trim_start().starts_with('#') => values
                .extend([value(), basic_auth(&user, &value())].map(|it| ("password".into(), it))),
            _ => {}
        }
        // A key in PEM, or a token on a line of its own.
        values.extend(
            (!word.trim_end_matches('=').contains(['=', ':', '<']))
                .then(|| (String::new(), word.into())),
        );
        (keyword, rest) = (word, rest[word.len()..].trim_start());
    }
}

/// `<name>value</name>`, on any lines.
fn of_tags(text: &str, values: &mut Vec<(String, String)>) {
    let elements = text.split('<').skip(1).filter_map(|element| element.split_once('>'));
    for (tag, value) in elements.filter(|(tag, _)| tag.starts_with(char::is_alphabetic)) {
        values.push((tag.split(' ').next().unwrap_or(tag).into(), value.trim().into()));
    }
}

/// Each `name=value` in a line, also inside another's value, as in a connection string.
fn of_pairs(line: &str, values: &mut Vec<(String, String)>) {
    let separators = line.match_indices(['=', ':']);
    for (at, _) in separators.filter(|(at, sign)| *sign == "=" || line[at + 1..].starts_with(' ')) {
        let before = line[..at].trim_end_matches([' ', '"', '\'']);
        let name = before.rsplit(|c: char| !c.is_alphanumeric() && !"_-.".contains(c)).next();
        let Some(name) = name.filter(|name| !name.is_empty()) else { continue };
        let rest = line[at + 1..].trim_start();
        let end = rest.find([' ', '\t', ';', ',', '&', '"', '\'', '}']).unwrap_or(rest.len());
        // The first word of a phrase is no value by itself.
        let tail = &rest[end..];
        let is_phrase =
            tail.strip_prefix(' ').is_some_and(|it| it.starts_with(char::is_alphanumeric))
                && !tail.contains('=');
        let Some(value) = quoted(rest).or((!is_phrase).then(|| rest[..end].into())) else {
            continue;
        };
        // NuGet writes `key="Password" value="..."`, and Kubernetes `name` above `value`.
        let is_label = |(own, _): &mut (String, String)| {
            name == "value" && ["key", "name"].contains(&own.as_str())
        };
        let label = values.pop_if(is_label).map(|(_, label)| label);
        values.push((label.unwrap_or(name.into()), value));
    }
}

fn of_line(line: &str, values: &mut Vec<(String, String)>) {
    of_pairs(line, values);
    if line.starts_with('<') {
        return;
    }
    // `user:password`, and the five fields of `.pgpass`.
    let fields: Vec<_> = line.splitn(5, ':').collect();
    if matches!(fields.len(), 2 | 5) && !line.contains([' ', '=', '/']) {
        values.extend(fields.last().map(|last| ("password".into(), (*last).into())));
    }
    for (name, value) in ["=", ": "].iter().filter_map(|separator| line.split_once(separator)) {
        let value = value.trim();
        let uncommented = value.split(" #").next().unwrap_or(value).trim();
        let value = quoted(value).unwrap_or(uncommented.into());
        if values.last().is_none_or(|(_, last)| *last != value) {
            values.push((name.trim().into(), value));
        }
    }
}
