//! Telling a secret from an ordinary value, by its name and by its shape.

/// A word of a name that ends like this makes it a secret's.
const SECRET_ENDINGS: [&str; 9] = [
    "token",
    "secret",
    "secrets",
    "password",
    "passwd",
    "passphrase",
    "credential",
    "credentials",
    "apikey",
];
/// These mark a secret only as whole words, and not inside `PATH` or `AUTHOR`.
const SECRET_WORDS: [&str; 9] =
    ["key", "pat", "pass", "pw", "pwd", "auth", "authorization", "creds", "cookie"];
/// With one of these before `key` or `token`, the value is public: `GPG_KEY`, `eos_token`.
const PUBLIC_KINDS: [&str; 18] = [
    "public", "pub", "gpg", "pgp", "cache", "sort", "primary", "object", "text", "bos", "eos",
    "pad", "unk", "sep", "cls", "mask", "stop", "special",
];
/// A name that ends in one of these says something about a secret: `TOKEN_FILE`, `AUTH_METHOD`.
const ABOUT_A_SECRET: [&str; 16] = [
    "file", "path", "dir", "sock", "url", "uri", "host", "endpoint", "user", "username", "name",
    "type", "method", "mode", "length", "region",
];
const SWITCHES: [&str; 5] = ["true", "false", "none", "null", "auto"];

/// How the access tokens of well-known services begin.
const TOKEN_PREFIXES: [&str; 24] = [
    "hf_",
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "ghr_",
    "github_pat_",
    "glpat-",
    "gldt-",
    "glcbt-",
    "pypi-",
    "npm_",
    "xoxb-",
    "xoxp-",
    "sk-",
    "sk_live_",
    "nvapi-",
    "dckr_pat_",
    "AKIA",
    "ASIA",
    "AIza",
    "ya29.",
    "eyJ",
    "mlb-secret-",
];
const MIN_TOKEN_BODY: usize = 16;
/// Shorter text turns up in innocent files by chance.
const MIN_DISTINCTIVE: usize = 8;

/// The words of `authToken`, `AUTH_TOKEN` or `auth-token`, in lower case.
fn words(name: &str) -> Vec<String> {
    let runs = name.split(|c: char| !c.is_ascii_alphabetic());
    runs.flat_map(pieces).map(str::to_ascii_lowercase).collect()
}

/// Splits letters and digits where a new word or number begins.
fn pieces(run: &str) -> impl Iterator<Item = &str> {
    let continues = |a: &u8, b: &u8| {
        a.is_ascii_digit() == b.is_ascii_digit()
            && !(a.is_ascii_lowercase() && b.is_ascii_uppercase())
    };
    run.as_bytes().chunk_by(continues).filter_map(|piece| str::from_utf8(piece).ok())
}

pub fn is_secret_name(name: &str) -> bool {
    let words = words(name);
    let is_secret_word = |(position, word): (usize, &String)| {
        let is_public = position > 0 && PUBLIC_KINDS.contains(&&*words[position - 1]);
        // Alone, these are a shell's folder and a table's column.
        let needs_company = ["pwd", "key"].contains(&word.as_str()) && words.len() == 1;
        (SECRET_ENDINGS.iter().any(|ending| word.ends_with(ending))
            || SECRET_WORDS.contains(&word.as_str()))
            && !is_public
            && !needs_company
    };
    words.iter().enumerate().any(is_secret_word)
        && words.last().is_none_or(|last| !ABOUT_A_SECRET.contains(&last.as_str()))
}

/// Whether a variable or param is a secret as a whole. One that is not may still hold some.
pub fn is_secret(name: &str, value: &str) -> bool {
    (is_secret_name(name) && !is_switch(value)) || value.contains("PRIVATE KEY-----")
}

/// Such a value only turns something on or off, and masking it would garble every log.
pub(super) fn is_switch(value: &str) -> bool {
    value.len() < 4 || SWITCHES.iter().any(|switch| value.eq_ignore_ascii_case(switch))
}

pub(super) fn tokens_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c));
    words.map(|word| word.trim_end_matches('.')).filter(|word| {
        let mut bodies = TOKEN_PREFIXES.iter().filter_map(|prefix| word.strip_prefix(prefix));
        bodies.any(|body| body.len() >= MIN_TOKEN_BODY && !is_readable(body))
    })
}

/// Whether it is made of words and numbers, like a host's name, a path or `BertForMaskedLM`.
pub(super) fn is_readable(text: &str) -> bool {
    let is_words = |run: &str| {
        let pieces: Vec<_> = pieces(run).collect();
        let is_number = |piece: &&str| piece.starts_with(|c: char| c.is_ascii_digit());
        let is_short = |piece: &&str| piece.len() <= if is_number(piece) { 8 } else { 15 };
        let has_inner_number = pieces.iter().rev().skip(1).any(is_number);
        run.len() < MIN_DISTINCTIVE
            || (pieces.iter().all(is_short) && pieces.len() <= run.len() / 3 && !has_inner_number)
    };
    !text.contains(['!', '#', '$', '%', '^', '&', '*'])
        && text.split(|c: char| !c.is_ascii_alphanumeric()).all(is_words)
}

/// Whether a file that holds this secret must have got it from the secret. That cannot be said of
/// `postgres` or `us-east-1`, which innocent files hold too.
pub(super) fn is_distinctive(value: &str) -> bool {
    const LONGEST_WORD: usize = 10;
    const LONGEST_REGION: usize = 24;
    let is_word = |word: &str| {
        word.bytes().all(|byte| byte.is_ascii_alphabetic()) && pieces(word).count() <= 1
    };
    let without_number = value.trim_end_matches(|c: char| c.is_ascii_digit());
    let parts: Vec<_> = without_number.split(['-', '_', '.']).collect();
    let is_common = match value.len() - without_number.len() {
        0 => value.len() <= LONGEST_WORD,
        1 => parts.len() > 1 && value.len() <= LONGEST_REGION,
        _ => false,
    };
    let boasts = SECRET_ENDINGS.iter().any(|word| value.contains(word) && value != *word);
    value.len() >= MIN_DISTINCTIVE && (boasts || !is_common || !parts.into_iter().all(is_word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names() {
        for name in [
            "HF_TOKEN",
            "GH_PAT",
            "_authToken",
            "PGPASSWORD",
            "WANDB_API_KEY",
            "db-pass",
            "SSH_KEY",
            "aws_secret_access_key",
            "MYSQL_PWD",
            "client_secret",
        ] {
            assert!(is_secret_name(name), "{name}");
        }
        for name in [
            "PATH",
            "PWD",
            "TOKENIZER",
            "MAX_TOKENS",
            "eos_token",
            "GPG_KEY",
            "AUTHOR",
            "key",
            "TOKEN_FILE",
            "SSH_AUTH_SOCK",
            "token_uri",
            "PATCH",
            "BYPASS",
        ] {
            assert!(!is_secret_name(name), "{name}");
        }
    }

    #[test]
    fn tokens_are_told_from_names_that_begin_alike() {
        let random = "QzXwKpLmNbVcRtYuHjGfDsAeIoPlMkJnBh";
        let text =
            format!("hf_BertForSequenceClassification hf_hub_download sk-learn a=hf_{random}.");
        assert_eq!(Vec::from_iter(tokens_in(&text)), [format!("hf_{random}")]);
    }

    #[test]
    fn ordinary_words_are_not_searched_for() {
        for value in ["us-east-1", "northamerica-northeast1", "production", "password", "short"] {
            assert!(!is_distinctive(value), "{value}");
        }
        for value in ["hunter22", "correct-horse-battery", "topsecret", "s3cr3t-t0ken", "p@ssw0rd"]
        {
            assert!(is_distinctive(value), "{value}");
        }
    }
}
