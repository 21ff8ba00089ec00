//! One type for each kind of digest, so that none can stand in for another.

use std::fmt;

use super::codec::{Decoded, Field};

macro_rules! id {
    ($(#[$doc:meta])* $visibility:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name(pub(crate) [u8; 32]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&blake3::Hash::from(self.0).to_hex())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = blake3::HexError;

            fn from_str(hex: &str) -> Result<Self, Self::Err> {
                Ok(Self(blake3::Hash::from_hex(hex)?.into()))
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl Field for $name {
            fn write(&self, out: &mut Vec<u8>) {
                self.0.write(out);
            }

            fn read(input: &mut &[u8]) -> Decoded<Self> {
                Field::read(input).map(Self)
            }
        }
    };
}

id! {
    /// The plain BLAKE3 of some bytes, as `b3sum` prints it.
    pub FileId
}
id! {
    /// The Merkle digest of a tree.
    pub TreeId
}
id! {
    /// The digest of an output: a tree, its place and what it needs at run time.
    pub OutputId
}
id! {
    /// The cache key of a step: the digest of its derivation, which lists all that decides its
    /// output.
    pub Key
}
id! {
    /// The name of a pack. It is random, so a new pack never replaces one that is being deleted.
    pub(crate) PackId
}

impl FileId {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }
}

/// Hashes in BLAKE3's key-derivation mode, where each context is a hash function of its own: no
/// file's bytes can be chosen to have the digest of a tree or a key.
pub(crate) fn digest(context: &str, value: &impl Field) -> [u8; 32] {
    let mut bytes = Vec::new();
    value.write(&mut bytes);
    blake3::derive_key(context, &bytes)
}
