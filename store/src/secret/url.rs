//! The credentials in URLs: logins, signed queries, and conda's tokens.

use percent_encoding::percent_decode_str;

use super::formats::basic_auth;
use super::rule::{boasts, has_digit, is_distinctive, is_readable, tokens_in};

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
/// Query parameters that are removed only from a URL that also has a `Signature`.
const OF_SIGNATURES: [&str; 5] =
    ["expires", "policy", "key-pair-id", "awsaccesskeyid", "googleaccessid"];

pub fn without_credentials(text: &str) -> String {
    split(text, &mut Vec::new())
}

/// The secret parts of the URLs in a text, as they are written there.
pub fn url_credentials(text: &str) -> Vec<&str> {
    let mut found = Vec::new();
    split(text, &mut found);
    found.into_iter().map(|(_, secret)| secret).collect()
}

/// The secret parts of the URLs in a text, in each form in which a program may print them, and
/// whether each is a user's password.
pub(super) fn credentials_as_printed(text: &str) -> Vec<(String, bool)> {
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut found = Vec::new();
    split(text, &mut found);
    // These stand for a secret that is filled in later.
    found.retain(|(_, secret)| !secret.starts_with(['$', '{', '<']));
    let forms = found.into_iter().flat_map(|(user, secret)| {
        let header = user.map(|user| basic_auth(&decoded(user), &decoded(secret)));
        [secret.to_owned(), decoded(secret)]
            .into_iter()
            .chain(header)
            .map(move |form| (form, user.is_some()))
    });
    forms.collect()
}

/// Each secret, with the user whose password it is.
type Credentials<'a> = Vec<(Option<&'a str>, &'a str)>;

/// Gives the text without credentials.
fn split<'a>(text: &'a str, found: &mut Credentials<'a>) -> String {
    let mut clean = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        let (login, after) = after.split_at(login_len(after));
        // For ssh a user's name is no secret, and it chooses the repository.
        let kept = if before.ends_with("ssh") && !login.contains(':') { login } else { "" };
        add_login(login[kept.len()..].trim_end_matches('@'), found);
        let end =
            after.find(|c: char| c.is_whitespace() || "\"<>`".contains(c)).unwrap_or(after.len());
        // Punctuation after a URL is the sentence's.
        let end = after[..end].trim_end_matches(['\'', ',', ';', ':', ')', ']']).len();
        clean.extend([before, "://", kept, &without_tokens(&after[..end], found)]);
        rest = &after[end..];
    }
    clean + rest
}

/// Services take a token as the password, beside a fixed user's name; or as the user, beside a fixed
/// password or none.
fn add_login<'a>(login: &'a str, found: &mut Credentials<'a>) {
    const FIXED: [&str; 7] = [
        "",
        "oauth2accesstoken",
        "x-oauth-basic",
        "x-access-token",
        "gitlab-ci-token",
        "x-token-auth",
        "__token__",
    ];
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    if !FIXED.contains(&password) {
        found.push((Some(user), password));
    }
    let is_token = !is_readable(user) || tokens_in(user).next().is_some();
    if !FIXED.contains(&user) && FIXED.contains(&password) && (is_token || user.len() >= 20) {
        found.push((None, user));
    }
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
fn without_tokens<'a>(address: &'a str, found: &mut Credentials<'a>) -> String {
    let (address, query) = address.split_once('?').unwrap_or((address, ""));
    let (host, path) = address.split_at(address.find('/').unwrap_or(address.len()));
    // Conda channels carry their token as `/t/TOKEN`.
    let (above, below) = path.split_once("/t/").unwrap_or((path, ""));
    // Package pools file `tensorflow-gpu` under `/t/` too, and forums their topics.
    let is_folder = |name: &str| {
        is_readable(name) && !boasts(name) && (name.starts_with(['t', 'T']) || !has_digit(name))
    };
    let token = below.split('/').next();
    let token = token.filter(|it| is_distinctive(it) && !it.contains('.') && !is_folder(it));
    let path = match token {
        Some(token) => {
            found.push((None, token));
            split(above, found) + &split(&below[token.len()..], found)
        }
        None => split(path, found),
    };
    let pairs = || query.split('&').map(|pair| (pair, pair.split_once('=').unwrap_or((pair, ""))));
    let is_signed = pairs().any(|(_, (name, _))| name.eq_ignore_ascii_case("signature"));
    let mut kept = Vec::new();
    for (pair, (name, value)) in pairs() {
        let name = name.to_ascii_lowercase();
        let own = ["x-amz-", "x-goog-"].iter().find_map(|prefix| name.strip_prefix(prefix));
        let is_secret = |name: &str| CREDENTIALS.contains(&name) || name.ends_with("-token");
        if is_secret(own.unwrap_or(&name)) {
            found.push((None, value));
        } else if own.is_none() && !(is_signed && OF_SIGNATURES.contains(&name.as_str())) {
            kept.push(split(pair, found));
        }
    }
    let query = kept.join("&");
    format!("{host}{path}{}{query}", if query.is_empty() { "" } else { "?" })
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
            assert_eq!(without_credentials(text), clean);
        }
    }

    #[test]
    fn a_users_name_is_no_secret() {
        for (url, secrets) in [
            ("https://oauth2accesstoken@example.org/simple", &[][..]),
            ("https://example.org/t/tensorflow-gpu/x.whl", &[]),
            ("https://oauth2accesstoken:p%40ss@example.org", &["p%40ss"]),
            ("https://0a1b2c3d4e5f:x-oauth-basic@example.org", &["0a1b2c3d4e5f"]),
            ("https://example.org/conda/t/0a1b2c3d4e5f/main?token=t&id=1", &["0a1b2c3d4e5f", "t"]),
        ] {
            assert_eq!(url_credentials(url), secrets);
        }
    }
}
