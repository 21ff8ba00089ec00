//! Takes credentials out of the URLs in a text, before it is shown, hashed or kept.

/// Query parameters that grant access and do not choose the content. A vaguer name, such as `key`,
/// must stay: two URLs that differ in it may be two files.
const CREDENTIALS: [&str; 10] = [
    "token",
    "access_token",
    "private_token",
    "job_token",
    "api_key",
    "apikey",
    "password",
    "secret",
    "sig",
    "signature",
];
/// These go only from a URL that has a `Signature`.
const OF_SIGNATURES: [&str; 5] =
    ["expires", "policy", "key-pair-id", "awsaccesskeyid", "googleaccessid"];

pub fn redact(text: &str) -> String {
    let mut clean = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        let (login, after) = after.split_at(login_len(after));
        // For ssh a user's name is no secret, and it chooses the repository.
        let kept = if before.ends_with("ssh") && !login.contains(':') { login } else { "" };
        let end =
            after.find(|c: char| c.is_whitespace() || "\"<>`".contains(c)).unwrap_or(after.len());
        // Punctuation after a URL is the sentence's.
        let end = after[..end].trim_end_matches(['\'', ',', ';', ':', ')', ']']).len();
        clean.extend([before, "://", kept, &without_tokens(&after[..end])]);
        rest = &after[end..];
    }
    clean + rest
}

/// The length of the `user:password@` that `address` starts with. People paste passwords with
/// characters that should have been escaped, so a colon that begins no port begins a password.
fn login_len(address: &str) -> usize {
    let ends_host = |c: char| c.is_whitespace() || "/?#\"'".contains(c);
    let line = address.lines().next().unwrap_or_default();
    let authority = line.split(ends_host).next().unwrap_or_default();
    let is_port = |text: &str| {
        text.trim_end_matches([',', ';', ':', ')', ']', '`', '.'])
            .bytes()
            .all(|byte| byte.is_ascii_digit())
    };
    let has_password = !authority.starts_with('[')
        && authority.split_once(':').is_some_and(|(_, rest)| !is_port(rest));
    let first = if has_password { line.find('@') } else { authority.find('@') };
    first.map_or(0, |at| {
        at + line[at..].split(ends_host).next().and_then(|rest| rest.rfind('@')).unwrap_or(0) + 1
    })
}

/// `address` is a URL from its host on.
fn without_tokens(address: &str) -> String {
    let (address, query) = address.split_once('?').unwrap_or((address, ""));
    let (host, path) = address.split_at(address.find('/').unwrap_or(address.len()));
    // Conda channels carry their token as `/t/xx-TOKEN`.
    let token = path.strip_prefix("/t/").and_then(|rest| rest.split('/').next());
    let is_token = |token: &&str| token.len() >= 32 && token.as_bytes()[2] == b'-';
    let path = token.filter(is_token).map_or(path, |token| &path["/t/".len() + token.len()..]);
    let name_of = |pair: &str| pair.split('=').next().unwrap_or_default().to_ascii_lowercase();
    let is_signed = query.split('&').any(|pair| name_of(pair) == "signature");
    let is_credential = |name: &str| {
        CREDENTIALS.contains(&name)
            || (is_signed && OF_SIGNATURES.contains(&name))
            || name.starts_with("x-amz-")
            || name.starts_with("x-goog-")
    };
    let query = query
        .split('&')
        .filter(|pair| !is_credential(&name_of(pair)))
        .collect::<Vec<_>>()
        .join("&");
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
            ("url = 'http://u:a/b?<c d@example.org:81/f'", "url = 'http://example.org:81/f'"),
            ("http://example.org:81/a@b?policy=a", "http://example.org:81/a@b?policy=a"),
            ("ssh://alice@example.org/~/r", "ssh://alice@example.org/~/r"),
            ("git@example.org:a/b.git", "git@example.org:a/b.git"),
        ] {
            assert_eq!(redact(text), clean);
        }
    }
}
