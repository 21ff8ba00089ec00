//! What is a secret, and keeping secrets out of all that is shown, hashed or kept.
//!
//! `rule` decides by a value's name and shape, `url` finds the credentials in URLs, and `formats` finds
//! the values in a secret file. A [`Redactor`] holds what they found.

mod formats;
mod redactor;
mod rule;
mod url;

pub use self::redactor::{MaskingWriter, Redactor};
pub use self::rule::{is_distinctive, is_secret, is_secret_name};
pub use self::url::{url_credentials, without_credentials};

/// What stands for a secret.
pub const MASK: &str = "***";

/// Removes the secrets that show by their form alone: the credentials of URLs, and access tokens.
pub fn redact(text: &str) -> String {
    let text = url::without_credentials(text);
    rule::tokens_in(&text).fold(text.clone(), |clean, token| clean.replace(token, MASK))
}
