//! Steps can print anything, so their text is cleaned before a terminal or a CI runner reads it.

/// Removes a line's escape sequences, and turns other control characters but tabs into spaces.
pub(super) fn strip_controls(line: &str) -> String {
    let mut parts = line.split('\x1b');
    let start = parts.next().unwrap_or_default();
    let without_sequence = |part: &str| {
        // `ESC ]` sets a window's title, for example, and ends at a bell or at `ESC \`.
        if part.starts_with(']') {
            return part.split_once('\x07').map_or("", |(_, rest)| rest).to_owned();
        }
        if let Some(rest) = part.strip_prefix('\\') {
            return rest.to_owned();
        }
        let rest = part.strip_prefix('[').map(|codes| {
            codes.trim_start_matches(|c: char| c.is_ascii_digit() || ";?".contains(c))
        });
        rest.map_or(part.to_owned(), |rest| rest.chars().skip(1).collect())
    };
    let line = parts.fold(start.to_owned(), |line, part| line + &without_sequence(part));
    line.replace(|c: char| c.is_control() && c != '\t', " ")
}

/// Keeps a CI runner from reading text as a command. Runners act on `::` at a line's start, on
/// `##[` and `##vso[` anywhere, and on escape sequences; and they end a line at a carriage return.
pub(super) fn defuse_ci_commands(text: &str) -> String {
    let line = |line: &str| {
        let line = strip_controls(line).replace("##[", "## [").replace("##vso[", "## vso[");
        if line.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}').starts_with("::")
        {
            format!("| {line}")
        } else {
            line
        }
    };
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}
