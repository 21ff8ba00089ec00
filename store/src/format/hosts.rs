//! The hosts on which a step has been built. A remote keeps this list under the key of the step's
//! declared facts, so that a machine can find the result whose dependencies it has.

use super::codec::{self, Decoded, ensure, fields, record};
use super::id::Key;
use super::result::{BuildResult, HostUse};

/// The limits on a list, which may come from a stranger.
const MAX_HOSTS: usize = 32;
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct KnownHost {
    /// The key of the result that was built there.
    pub(crate) key: Key,
    pub(crate) used: HostUse,
    /// When the result was built, if that was to replace another.
    pub(crate) rebuilt_at: Option<i64>,
}
fields!(KnownHost { key, used, rebuilt_at });

/// Readers take the first that fits. Rebuilds come first, from the latest, and then the others in the
/// order in which they arrived, so that like machines agree on one result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Hosts(pub(crate) Vec<KnownHost>);

pub(crate) struct CompressedHosts {
    zstd: Box<[u8]>,
}
record!("mlb hosts 1\n", CompressedHosts { zstd });

impl CompressedHosts {
    pub(crate) fn open(&self) -> Decoded<Hosts> {
        let hosts: Vec<_> = codec::read_whole(&codec::decompress(&self.zstd, MAX_BYTES)?)?;
        ensure(hosts.len() <= MAX_HOSTS, "lists too many hosts").map(|()| Hosts(hosts))
    }
}

impl KnownHost {
    pub(crate) fn of(result: &BuildResult) -> Self {
        let (key, used) = (result.derivation.key(), result.derivation.host_use());
        Self { key, used, rebuilt_at: result.provenance.is_rebuild().then_some(result.built_at) }
    }

    /// Whether this is a later rebuild that fits every machine which `other` fits.
    pub(crate) fn replaces(&self, other: &Self) -> bool {
        self.key != other.key
            && self.rebuilt_at > other.rebuilt_at
            && self.used.iter().all(|(name, state)| other.used.get(name) == Some(state))
    }
}

impl Hosts {
    pub(crate) fn has(&self, host: &KnownHost) -> bool {
        self.0.iter().any(|known| known.key == host.key && known.rebuilt_at >= host.rebuilt_at)
    }

    /// Adds a host in place of the result that it has `replaced`. A full list loses its oldest.
    pub(crate) fn add(&mut self, host: KnownHost, replaced: Option<Key>) {
        self.0.retain(|known| known.key != host.key && Some(known.key) != replaced);
        let size = |host: &KnownHost| {
            host.used.iter().map(|(name, state)| (name.len() + state.len() + 8) as u64).sum::<u64>()
        };
        let is_full = |hosts: &[KnownHost]| {
            hosts.len() >= MAX_HOSTS
                || hosts.iter().chain([&host]).map(size).sum::<u64>() > MAX_BYTES / 2
        };
        while !self.0.is_empty() && is_full(&self.0) {
            let oldest = self.0.iter().position(|known| known.rebuilt_at.is_none());
            self.0.remove(oldest.unwrap_or(self.0.len() - 1));
        }
        let position = self.0.partition_point(|known| match host.rebuilt_at {
            Some(_) => known.rebuilt_at > host.rebuilt_at,
            None => true,
        });
        self.0.insert(position, host);
    }

    pub(crate) fn compressed(&self) -> std::io::Result<CompressedHosts> {
        let mut bytes = Vec::new();
        codec::Field::write(&self.0, &mut bytes);
        // The lists of two hosts are nearly the same, which only a long window notices.
        let mut zstd = zstd::bulk::Compressor::new(3)?;
        zstd.set_parameter(zstd::zstd_safe::CParameter::WindowLog(24))?;
        Ok(CompressedHosts { zstd: zstd.compress(&bytes)?.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::codec::Record;

    #[test]
    fn rebuilds_lead_and_a_full_list_loses_its_oldest() {
        let host = |number, rebuilt_at| KnownHost {
            key: Key([number; 32]),
            used: HostUse::new(),
            rebuilt_at,
        };
        let mut hosts = Hosts::default();
        (0..3).for_each(|number| hosts.add(host(number, None), None));
        hosts.add(host(100, Some(5)), Some(Key([1; 32])));
        hosts.add(host(101, Some(9)), None);
        let numbers = |hosts: &Hosts| Vec::from_iter(hosts.0.iter().map(|host| host.key.0[0]));
        assert_eq!(numbers(&hosts), [101, 100, 0, 2]);
        (3..32).for_each(|number| hosts.add(host(number, None), None));
        assert_eq!(numbers(&hosts)[..4], [101, 100, 2, 3]);
        let stored = hosts.compressed().unwrap().encode();
        assert_eq!(CompressedHosts::decode(&stored).unwrap().open().unwrap(), hosts);
    }
}
