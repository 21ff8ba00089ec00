//! Takes credentials out of the URLs in a text, before it is shown, hashed or kept.

/// Query parameters that grant access and do not choose the content. A vaguer name, such as `key`,
/// must stay: two URLs that differ in it may be two files.
const CREDENTIALS: [&str; 16] = [
    "token",
    "access_token",
    "private_token",
    "job_token",
    "auth",
    "api_key",
    "apikey",
    "password",
    "secret",
    "sig",
    "signature",
    "expires",
    "awsaccesskeyid",
    "googleaccessid",
    "key-pair-id",
    "policy",
];

pub fn redact(text: &str) -> String {
    let mut clean = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        let end =
            after.find(|c: char| c.is_whitespace() || "\"<>`".contains(c)).unwrap_or(after.len());
        // Punctuation after a URL is the sentence's.
        let end = after[..end].trim_end_matches(['\'', ',', ';', ':', ')', ']']).len();
        clean.extend([before, "://", &without_credentials(&after[..end])]);
        rest = &after[end..];
    }
    clean + rest
}

/// `address` is what follows a URL's `://`.
fn without_credentials(address: &str) -> String {
    let (address, query) = address.split_once('?').unwrap_or((address, ""));
    let (authority, path) = address.split_at(address.find('/').unwrap_or(address.len()));
    let host = authority.rsplit('@').next().unwrap_or_default();
    // Conda channels carry their token as `/t/xx-TOKEN`.
    let token = path.strip_prefix("/t/").and_then(|rest| rest.split('/').next());
    let is_token = |token: &&str| token.len() >= 32 && token.as_bytes()[2] == b'-';
    let path = token.filter(is_token).map_or(path, |token| &path["/t/".len() + token.len()..]);
    let is_harmless = |pair: &&str| {
        let name = pair.split('=').next().unwrap_or_default().to_ascii_lowercase();
        !(name.is_empty()
            || CREDENTIALS.contains(&name.as_str())
            || name.starts_with("x-amz-")
            || name.starts_with("x-goog-"))
    };
    let query = query.split('&').filter(is_harmless).collect::<Vec<_>>().join("&");
    format!("{host}{}{}{}", redact(path), if query.is_empty() { "" } else { "?" }, redact(&query))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_and_the_rest_stays() {
        for (text, clean) in [
            (
                "get https://me:p@ss@example.org/a@b.tar failed",
                "get https://example.org/a@b.tar failed",
            ),
            ("'https://token@example.org' \"s3://b/k\"", "'https://example.org' \"s3://b/k\""),
            ("https://example.org/f?id=1&X-Amz-Signature=x&token=y", "https://example.org/f?id=1"),
            (
                "https://example.org/t/ab-0123456789abcdef0123456789abcdef/c",
                "https://example.org/c",
            ),
            ("https://example.org/t/file?key=a", "https://example.org/t/file?key=a"),
            ("http://a:b@one/x,http://c:d@two/y", "http://one/x,http://two/y"),
            ("git@example.org:a/b.git", "git@example.org:a/b.git"),
        ] {
            assert_eq!(redact(text), clean);
        }
    }
}
