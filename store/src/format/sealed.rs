//! The envelope around every record that is shared: a checksum, and optionally a signature.

use ed25519_dalek::VerifyingKey;

use super::codec::{self, Decoded, Field, Record, ensure, fields};
use super::id::{FileId, Key};
use super::result::BuildResult;

const TAG: &str = "mlb sealed 1\n";

/// An Ed25519 signature over a record's bytes. Those begin with the record's tag, so it cannot be
/// reused for another kind of record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub(crate) signer: [u8; 32],
    pub(crate) bytes: [u8; 64],
}
fields!(Signature { signer, bytes });

impl Signature {
    fn covers(&self, message: &[u8]) -> bool {
        let signature = ed25519_dalek::Signature::from_bytes(&self.bytes);
        VerifyingKey::from_bytes(&self.signer)
            .is_ok_and(|signer| signer.verify_strict(message, &signature).is_ok())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sealed<T> {
    pub record: T,
    pub(crate) signature: Option<Signature>,
    /// Whether this store built it, and so trusts it and may sign it. This is never sent to a
    /// remote.
    pub(crate) is_own: bool,
}

impl<T> Sealed<T> {
    pub fn unsigned(record: T) -> Self {
        Self { record, signature: None, is_own: false }
    }

    pub fn built_here(record: T) -> Self {
        Self { is_own: true, ..Self::unsigned(record) }
    }

    pub fn is_built_here(&self) -> bool {
        self.is_own
    }
}

impl Sealed<BuildResult> {
    pub(crate) fn decode_for(key: Key, bytes: &[u8]) -> Decoded<Self> {
        let result = Self::decode(bytes)?;
        ensure(result.record.derivation.key() == key, "belongs to another key")?;
        Ok(result)
    }
}

impl<T: Record> Field for Sealed<T> {
    fn write(&self, out: &mut Vec<u8>) {
        let record = self.record.encode();
        codec::write_bytes(&record, out);
        FileId::of(&record).write(out);
        self.signature.write(out);
    }

    fn read(input: &mut &[u8]) -> Decoded<Self> {
        let Sealed { record, signature, is_own } = read_envelope(input)?;
        Ok(Self { record: T::decode_checked(record)?, signature, is_own })
    }
}

impl<T: Record> Record for Sealed<T> {
    const TAG: &'static str = TAG;

    fn decode(bytes: &[u8]) -> Decoded<Self> {
        codec::read_whole(codec::strip_tag(bytes, TAG)?)
    }
}

/// Checks an envelope's checksum and signature, and leaves the record in it undecoded.
pub(crate) fn open_envelope(bytes: &[u8]) -> Decoded<Sealed<&[u8]>> {
    read_envelope(&mut codec::strip_tag(bytes, TAG)?)
}

fn read_envelope<'a>(input: &mut &'a [u8]) -> Decoded<Sealed<&'a [u8]>> {
    let record = codec::read_bytes(input)?;
    ensure(FileId::read(input)? == FileId::of(record), "fails its checksum")?;
    let signature = Option::<Signature>::read(input)?;
    let is_valid = signature.as_ref().is_none_or(|signature| signature.covers(record));
    ensure(is_valid, "has an invalid signature")?;
    Ok(Sealed { record, signature, is_own: false })
}
