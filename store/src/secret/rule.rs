//! This module tells a secret from an ordinary value, by its name and by its shape.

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
const SECRET_WORDS: [&str; 6] = ["pat", "pw", "pwd", "authorization", "creds", "cookie"];
/// These words also have everyday meanings, as in `S3_KEY` and `OPT_PASS`, so the value decides.
const WEAK_WORDS: [&str; 3] = ["key", "pass", "auth"];
/// After one of these, a weak word means a credential: `API_KEY`, `DB_PASS`.
const GUARDED: &str = "api access private signing ssh license encryption master deploy \
                       db database mysql postgres pg redis admin root login smtp proxy basic";
/// With one of these before `key` or `token`, the value is public: `GPG_KEY`, `eos_token`.
const PUBLIC_KINDS: [&str; 20] = [
    "public", "pub", "gpg", "pgp", "cache", "sort", "primary", "object", "text", "bos", "eos",
    "pad", "unk", "sep", "cls", "mask", "stop", "special", "opt", "llvm",
];
/// A name that ends in one of these says something about a secret: `TOKEN_FILE`, `AUTH_METHOD`.
const ABOUT_A_SECRET: [&str; 20] = [
    "file", "path", "dir", "sock", "url", "uri", "host", "endpoint", "user", "username", "name",
    "type", "method", "mode", "length", "region", "store", "helper", "source", "provider",
];
/// In a secret file, a name that ends in one of these is a setting beside the secret.
const SETTINGS: &str = "host hostname server machine domain port user username login email region \
                        zone name dbname database id project bucket profile namespace cluster \
                        context env environment type kind mode method level version encoding";
/// In a secret file, a hexadecimal value under a name that ends in one of these is a public id.
const DIGESTS: &str = "revision rev commit ref sha digest checksum";
/// Default passwords and fixed user names, which innocent files hold too.
const EVERYDAY: &str = "postgres mysql redis root admin user guest test testing example dummy \
                        default changeme password secret token minioadmin localhost production \
                        staging development unused empty __token__ oauth2accesstoken x-oauth-basic \
                        eastus eastus2 westus westus2 centralus westeurope northeurope";
/// How the names of cloud regions begin.
const AREAS: &str = "us eu ap sa ca me af il mx cn asia europe africa australia northamerica \
                     southamerica";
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
/// Text that is shorter than this turns up in innocent files by chance.
pub(super) const MIN_DISTINCTIVE: usize = 8;

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known.eq_ignore_ascii_case(word))
}

pub(super) fn has_digit(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_digit())
}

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

/// The words of a name that speak of a secret, each with whether it leaves no doubt.
fn secret_words(name: &str) -> Vec<(String, bool)> {
    let words = words(name);
    if words.last().is_some_and(|last| ABOUT_A_SECRET.contains(&last.as_str())) {
        return Vec::new();
    }
    let judged = words.iter().enumerate().filter_map(|(position, word)| {
        let before = words[..position].last().map_or("", String::as_str);
        // Alone, these are a shell's folder and a table's column.
        let needs_company = ["pwd", "key"].contains(&word.as_str()) && words.len() == 1;
        let is_strong = SECRET_ENDINGS.iter().any(|ending| word.ends_with(ending))
            || SECRET_WORDS.contains(&word.as_str());
        let counts = (is_strong || WEAK_WORDS.contains(&word.as_str()))
            && !PUBLIC_KINDS.contains(&before)
            && !needs_company;
        counts.then(|| (word.clone(), is_strong || words.len() == 1 || is_among(GUARDED, before)))
    });
    judged.collect()
}

/// Whether some value would be a secret under this name.
pub fn is_secret_name(name: &str) -> bool {
    !secret_words(name).is_empty()
}

/// Whether the name is a password's. Unlike a token or a key, a password is often a plain word.
pub(super) fn is_password_name(name: &str) -> bool {
    secret_words(name).iter().any(|(word, _)| word.contains("pass") || word.starts_with("pw"))
}

pub(super) fn is_setting_name(name: &str) -> bool {
    words(name).last().is_some_and(|last| is_among(SETTINGS, last))
}

/// Whether an entry of a secret file is a commit's id or a checksum, as in `REVISION=3f9a8c2e`.
pub(super) fn is_public_digest(name: &str, value: &str) -> bool {
    words(name).last().is_some_and(|last| is_among(DIGESTS, last))
        && !is_secret_name(name)
        && value.trim_start_matches("sha256:").bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether the value is spelt like one word of a language, so that any prose or code may hold it.
pub(super) fn is_plain_word(value: &str) -> bool {
    const MAX_CONSONANTS: usize = 4;
    let mut consonants = value.split(|c: char| "aeiouy".contains(c.to_ascii_lowercase()));
    value.bytes().all(|byte| byte.is_ascii_alphabetic())
        && is_word_or_address(value)
        && !boasts(value)
        && consonants.all(|run| run.len() <= MAX_CONSONANTS)
}

/// Whether a variable or param is a secret as a whole. One that is not may still hold some.
pub fn is_secret(name: &str, value: &str) -> bool {
    let is_path = value.contains('/') && value.contains('.');
    // A tokenizer writes its special tokens like `<|image_pad|>` or `[IMG]`.
    let is_special = is_readable(value)
        && ["<>", "[]"].iter().any(|it| value.starts_with(&it[..1]) && value.ends_with(&it[1..]));
    let fits = |(word, is_sure): &(String, bool)| {
        *is_sure || (!is_path && (!is_readable(value) || (word != "key" && has_digit(value))))
    };
    (secret_words(name).iter().any(fits) && !is_switch(value) && !is_special)
        || value.contains("PRIVATE KEY-----")
}

/// Whether innocent files hold this value, even if the user has called it a secret.
pub(super) fn is_everyday(value: &str) -> bool {
    // Four given bytes turn up in any few gigabytes of weights.
    const MIN_SEARCHED: usize = 5;
    let is_region = value.split_once('-').is_some_and(|(area, _)| is_among(AREAS, area))
        && has_digit(value)
        && !is_distinctive(value);
    value.len() < MIN_SEARCHED || is_switch(value) || is_region || is_among(EVERYDAY, value)
}

/// Whether the value is one word, or is written like a host, a path or a setting.
pub(super) fn is_word_or_address(value: &str) -> bool {
    is_readable(value)
        && (value.contains(['.', '/', '='])
            || pieces(value).count() == 1 && !value.contains(['-', '_', ' ']))
}

/// Whether the value calls itself a secret, like `topsecret`.
pub(super) fn boasts(value: &str) -> bool {
    SECRET_ENDINGS.iter().any(|word| value.contains(word) && value != *word)
}

/// Whether the value only turns something on or off. Masking such a value would garble every log.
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

/// Whether the text is made of words and numbers, like a host's name, a path or `BertForMaskedLM`.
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

/// Whether its shape alone shows that a file which holds this value got it from the secret. That
/// cannot be said of `swordfish` or `us-east-1`.
pub fn is_distinctive(value: &str) -> bool {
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
    value.len() >= MIN_DISTINCTIVE
        && (boasts(value) || !is_common || !parts.into_iter().all(is_word))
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

    #[test]
    fn under_a_name_with_an_everyday_meaning_the_value_decides() {
        for (name, value, expected) in [
            ("s3_key", "models/bert-base.bin", false),
            ("s3_key", "runs/3f9a8c2e1b/last.pt", false),
            ("LABEL_KEY", "ground_truth", false),
            ("metric_key", "eval_accuracy", false),
            ("image_key", "pixel_values", false),
            ("STATE_DICT_KEY", "model_state_dict", false),
            ("S3_KEY", "models/bert/config.json", false),
            ("MODEL_KEY", "resnet50", false),
            ("OPT_PASS", "mem2reg", false),
            ("ANALYSIS_PASS", "liveness", false),
            ("IMAGE_TOKEN", "<|image_pad|>", false),
            ("WANDB_KEY", "3f9a8c2e1b7d4a6c", true),
            ("API_KEY", "blue-horse-staple", true),
            ("DB_PASS", "swordfish", true),
            ("NEXUS_PASS", "hunter2", true),
        ] {
            assert_eq!(is_secret(name, value), expected, "{name}={value}");
        }
    }
}
