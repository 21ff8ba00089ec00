//! Whom a store believes, and the key with which it signs what it has built.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;

use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use fs_err::os::unix::fs::OpenOptionsExt;

use crate::format::codec::Record;
use crate::format::sealed::Signature;
use crate::{BuildResult, Isolation, Sealed, decode_text, fsutil};

const PUBLIC: &str = "mlb-public-";
const SECRET: &str = "mlb-secret-";

fn hex(bytes: [u8; 32]) -> impl fmt::Display {
    blake3::Hash::from(bytes).to_hex()
}

fn parse_hex(text: &str, prefix: &str) -> Option<[u8; 32]> {
    Some(blake3::Hash::from_hex(text.trim().strip_prefix(prefix)?).ok()?.into())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicKey(pub(crate) [u8; 32]);

impl PublicKey {
    pub fn parse(text: &str) -> Option<Self> {
        let key = parse_hex(&decode_text(text.as_bytes(), u64::MAX).ok()?, PUBLIC);
        key.filter(|bytes| VerifyingKey::from_bytes(bytes).is_ok()).map(Self)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PUBLIC}{}", hex(self.0))
    }
}

/// It has neither `Debug` nor `Display`, so it cannot be printed by accident.
pub struct SecretKey(SigningKey);

impl SecretKey {
    /// Writes a new key to a file that does not exist yet, for its owner alone.
    pub fn generate(path: &Path) -> io::Result<Self> {
        let seed = fsutil::random()?;
        let mut file =
            fs_err::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        writeln!(file, "{SECRET}{}", hex(seed))?;
        file.sync_all()?;
        Ok(Self(SigningKey::from_bytes(&seed)))
    }

    pub fn parse(text: &str) -> Option<Self> {
        parse_hex(&decode_text(text.as_bytes(), u64::MAX).ok()?, SECRET)
            .map(|seed| Self(SigningKey::from_bytes(&seed)))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }
}

/// On a remote, each signer has its own name for an object, so that nobody can take its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    /// For those who ask for no signature.
    Any,
    Signer(PublicKey),
}

impl Slot {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        if text == "any" {
            Some(Self::Any)
        } else {
            parse_hex(text, "").map(|key| Self::Signer(PublicKey(key)))
        }
    }

    pub(crate) fn of<T>(sealed: &Sealed<T>) -> Self {
        sealed
            .signature
            .as_ref()
            .map_or(Self::Any, |signature| Self::Signer(PublicKey(signature.signer)))
    }

    pub(crate) fn admits<T>(self, sealed: &Sealed<T>) -> bool {
        self == Self::Any || self == Self::of(sealed)
    }

    /// What is signed also goes where those without trusted keys look.
    pub(crate) fn and_any(self) -> Vec<Self> {
        if self == Self::Any { vec![self] } else { vec![self, Self::Any] }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::Signer(key) => hex(key.0).fmt(f),
        }
    }
}

#[derive(Default)]
pub struct Trust {
    pub signing_key: Option<SecretKey>,
    /// If there are none, everybody is believed. Otherwise these are, and the signing key.
    pub trusted_keys: Vec<PublicKey>,
    /// What was built unconfined is a miss.
    pub requires_sandbox: bool,
}

impl Trust {
    pub(crate) fn own_slot(&self) -> Slot {
        self.signing_key.as_ref().map_or(Slot::Any, |key| Slot::Signer(key.public()))
    }

    fn signers(&self) -> Vec<Slot> {
        let own = self
            .signing_key
            .as_ref()
            .map(SecretKey::public)
            .filter(|own| !self.trusted_keys.contains(own));
        self.trusted_keys.iter().copied().chain(own).map(Slot::Signer).collect()
    }

    /// Where results are looked for.
    pub(crate) fn result_slots(&self) -> Vec<Slot> {
        if self.trusted_keys.is_empty() { vec![Slot::Any] } else { self.signers() }
    }

    /// Where a pull looks for manifests. Anybody's will do, since every byte is checked.
    pub(crate) fn pull_slots(&self) -> Vec<Slot> {
        if self.trusted_keys.is_empty() {
            vec![Slot::Any]
        } else {
            [self.signers(), vec![Slot::Any]].concat()
        }
    }

    /// Whose manifests and hints a push builds on. A signer must not, on a stranger's word, leave
    /// out chunks that its readers will need.
    pub(crate) fn push_slots(&self) -> Vec<Slot> {
        if self.signing_key.is_some() { self.signers() } else { self.pull_slots() }
    }

    pub(crate) fn believes(&self, result: &Sealed<BuildResult>) -> bool {
        self.is_confined_enough(&result.record)
            && (result.is_own || self.result_slots().iter().any(|slot| slot.admits(result)))
    }

    pub(crate) fn is_confined_enough(&self, result: &BuildResult) -> bool {
        !self.requires_sandbox || result.isolation != Isolation::Unconfined
    }

    pub(crate) fn seal<T: Record>(&self, record: T) -> Sealed<T> {
        let sign = |key: &SecretKey| Signature {
            signer: key.public().0,
            bytes: key.0.sign(&record.encode()).to_bytes(),
        };
        Sealed { signature: self.signing_key.as_ref().map(sign), is_own: false, record }
    }
}
