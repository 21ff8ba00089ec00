//! Parses durations and sizes as people write them.

use std::time::Duration;

pub(super) fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

/// Splits `1.5G` into its number, its unit and what follows.
fn quantity(text: &str) -> Option<(f64, String, &str)> {
    let (number, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let rest = rest.trim_start();
    let (unit, rest) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
    Some((number.parse().ok()?, unit.to_ascii_lowercase(), rest.trim_start()))
}

/// Parses `90m`, `1h 30m` or `1.5h`. A bare number is refused: CI systems disagree on its unit.
pub fn duration(mut text: &str) -> Option<Duration> {
    let mut seconds = (!text.is_empty()).then_some(0.0)?;
    while !text.is_empty() {
        let (number, unit);
        (number, unit, text) = quantity(text)?;
        seconds += number
            * match unit.as_str() {
                "ms" => 0.001,
                "s" | "sec" | "second" | "seconds" => 1.0,
                "m" | "min" | "minute" | "minutes" => 60.0,
                "h" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => 86_400.0,
                "w" | "week" | "weeks" => 604_800.0,
                "" if number == 0.0 => 0.0,
                _ => return None,
            };
    }
    Duration::try_from_secs_f64(seconds).ok()
}

/// `8G`, `8GB` and `8GiB` all mean 8 x 1024^3 bytes, as they do to Docker.
pub fn size(text: &str) -> Option<u64> {
    let (number, unit, "") = quantity(text)? else {
        return None;
    };
    let prefix = unit.strip_suffix('b').unwrap_or(&unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| {
        prefix == *known || (!known.is_empty() && prefix.strip_suffix('i') == Some(known))
    })?;
    Some((number * 1024_f64.powi(power as i32)) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        for text in ["90m", "1h30m", "1h 30 min", "1.5h", "5400s"] {
            assert_eq!(duration(text), Some(Duration::from_secs(5400)), "{text}");
        }
        for text in ["", "90", "-1s", "soon", "1h,", "9999999999999999999999999d"] {
            assert_eq!(duration(text), None, "{text}");
        }
    }

    #[test]
    fn sizes() {
        for text in ["8G", "8 GB", "8GiB", "8Gi", "8192m", "8589934592"] {
            assert_eq!(size(text), Some(8 << 30), "{text}");
        }
        for text in ["", "8X", "8ib", "G", "8G 1M"] {
            assert_eq!(size(text), None, "{text}");
        }
    }
}
