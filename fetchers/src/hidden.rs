//! Keeping the secrets in a source's URLs out of its spec, which is written to the lock.
//!
//! A token that the caller passes in only grants access, so it is masked, and a new token keeps the pin.
//! But what looks like a token may choose the file, as `?token=train` does in a recipe's own text, or
//! anything in a URL's path. That is masked too, and the spec gets a digest of it.

use mlb_store::FileId;
use mlb_store::secret::{Redactor, url_credentials, without_credentials};

use crate::pin::spec::{HIDDEN, digest_of};
use crate::{Declared, Ecosystem, List, Spec};

#[derive(Clone, Default)]
pub struct HiddenParts {
    redactor: Redactor,
    digest: Option<FileId>,
}

impl Declared {
    fn addresses(&self) -> Vec<&String> {
        match self {
            Self::Url(source) => source.mirrors.iter().collect(),
            Self::Git(source) => vec![&source.url],
            Self::Image(_) | Self::Hub(_) => Vec::new(),
            Self::Packages(source) => {
                let lines = if let List::Inline(lines) = &source.list { &lines[..] } else { &[] };
                match &source.ecosystem {
                    Ecosystem::Pypi { index, .. } => lines.iter().chain(index).collect(),
                    Ecosystem::Conda { channels, .. } => lines.iter().chain(channels).collect(),
                }
            }
        }
    }

    /// The `redactor` knows the secret params in it, and `passed` are the values that the caller gave.
    pub fn hidden_parts(&self, redactor: Redactor, passed: &[&str]) -> HiddenParts {
        const CONDA_TOKEN_LEN: usize = 32;
        let is_passed = |credential: &str| {
            passed.iter().any(|value| {
                *value == credential
                    || value.ends_with(&format!(":{credential}"))
                    || url_credentials(value).contains(&credential)
            })
        };
        let (mut parts, redactor) = (Vec::new(), redactor.only_distinctive());
        for address in self.addresses().into_iter().filter(|_| !self.has_sha256()) {
            let may_be_folder =
                |it: &str| it.len() < CONDA_TOKEN_LEN && address.contains(&format!("/t/{it}"));
            let counts = |it: &&str| !it.starts_with('$') && (!is_passed(it) || may_be_folder(it));
            parts.extend(url_credentials(address).into_iter().filter(counts).map(String::from));
            let rest = without_credentials(address);
            parts.extend((redactor.text(&rest) != rest).then_some(rest));
        }
        HiddenParts {
            redactor,
            digest: digest_of(&Vec::from_iter(parts.iter().map(String::as_str))),
        }
    }
}

impl HiddenParts {
    pub fn apply(&self, mut spec: Spec) -> Spec {
        spec.0.values_mut().for_each(|value| *value = self.redactor.text(value));
        spec.with_some(HIDDEN, self.digest)
    }
}
