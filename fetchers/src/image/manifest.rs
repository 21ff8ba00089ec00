//! The JSON documents of the OCI image format, which Docker's second format matches in all that is read.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::Result;
use crate::{Error, Sha256};

pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const TAG_ANNOTATION: &str = "org.opencontainers.image.ref.name";
pub(crate) const MAX_DOCUMENT: u64 = 8 << 20;

/// This machine's, as images name it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| {
        Error::new(format!("{what} cannot be read: {error}"), "name an OCI or Docker image")
    })
}

#[derive(Deserialize)]
pub(super) struct Descriptor {
    pub(super) digest: Sha256,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub(super) fn tag(&self) -> Option<&str> {
        self.annotations.as_ref()?.get(TAG_ANNOTATION).map(String::as_str)
    }
}

#[derive(Deserialize)]
pub(super) struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub(super) fn is_ours(&self) -> bool {
        (self.os.as_str(), self.architecture.as_str()) == ("linux", architecture())
    }
}

/// An index has `manifests`, and an image's manifest the rest.
#[derive(Deserialize)]
pub(super) struct Document {
    pub(super) manifests: Option<Vec<Descriptor>>,
    pub(super) config: Option<Descriptor>,
    pub(super) layers: Option<Vec<Descriptor>>,
}

/// Of several for this architecture, the one that asks least of the processor.
pub(super) fn for_this_machine(manifests: &[Descriptor]) -> Result<&Descriptor> {
    let fitting =
        manifests.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    fitting
        .min_by_key(|entry| entry.platform.as_ref().map(|platform| &platform.variant))
        .ok_or_else(|| foreign(manifests.iter().flat_map(|entry| &entry.platform)))
}

pub(super) fn foreign<'a>(platforms: impl IntoIterator<Item = &'a Platform>) -> Error {
    let name = |platform: &Platform| format!("{}/{}", platform.os, platform.architecture);
    let names: Vec<_> = platforms.into_iter().take(12).map(name).collect();
    Error::new(
        format!(
            "the image is for [{}], and this machine is linux/{}",
            names.join(", "),
            architecture()
        ),
        "name an image for this machine",
    )
}

#[derive(Deserialize)]
pub(super) struct ConfigFile {
    #[serde(flatten)]
    pub(super) platform: Platform,
    pub(super) created: Option<String>,
    pub(super) config: Option<Map<String, Value>>,
    pub(super) rootfs: RootFs,
}

#[derive(Deserialize)]
pub(super) struct RootFs {
    /// The digest of each layer before compression.
    pub(super) diff_ids: Option<Vec<Sha256>>,
}
