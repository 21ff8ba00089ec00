//! `image` sources: a root filesystem with its config, from a registry, an OCI layout or a Docker archive.

pub(crate) mod address;
mod config;
mod credentials;
mod docker_archive;
pub(crate) mod layer;
pub(crate) mod manifest;
pub(crate) mod registry;

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::{Checkout, Import, TreeId, in_parallel};

pub use self::address::{ImageAddress, Reference};
pub use self::config::ImageConfig;
use self::docker_archive::DockerArchive;
use self::layer::Layering;
use self::manifest::{ConfigFile, Document, MAX_DOCUMENT};
use self::registry::Registry;
use crate::error::Result;
use crate::sha256::Hashing;
use crate::{Error, Fetcher, Identity, Sha256, Spec, archive};

const MAX_INDEX_DEPTH: usize = 4;
const DOWNLOADS: usize = 4;

#[derive(Clone, Debug)]
pub struct ImageSource {
    written: String,
    pub address: ImageAddress,
}

/// An image whose documents have been read.
struct Image<'a> {
    /// Of its manifest; in a Docker archive, which has none, of its config.
    digest: Sha256,
    file: ConfigFile,
    layers: Layers<'a>,
}

enum Layers<'a> {
    Blobs(Blobs<'a>, Vec<Sha256>),
    Saved(DockerArchive, Vec<String>),
}

enum Blobs<'a> {
    Registry(Registry<'a>),
    Layout(PathBuf),
}

pub(crate) fn read_document(from: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if from.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)? as u64 > MAX_DOCUMENT {
        let cause = format!("a document of the image has over {} MiB", MAX_DOCUMENT >> 20);
        return Err(Error::new(cause, "name an OCI or Docker image"));
    }
    Ok(bytes)
}

fn check(what: &str, found: Sha256, expected: &Sha256) -> Result<()> {
    if found != *expected {
        let cause = format!("{what} has the sha256 {found}, and not {expected}");
        return Err(Error::new(cause, "the image is damaged, so copy or push it again"));
    }
    Ok(())
}

pub(crate) fn blob_path(digest: &Sha256) -> String {
    format!("blobs/sha256/{digest}")
}

impl Blobs<'_> {
    fn document(&self, digest: &Sha256, is_manifest: bool) -> Result<Vec<u8>> {
        let bytes = match self {
            Self::Registry(registry) if is_manifest => {
                registry.manifest(&format!("sha256:{digest}"))?
            }
            Self::Registry(registry) => registry.small_blob(digest)?,
            Self::Layout(folder) => read_document(fs::File::open(folder.join(blob_path(digest)))?)?,
        };
        check("a document of the image", Sha256::of(&bytes), digest).map(|()| bytes)
    }
}

/// From a manifest or an index to the image for this machine.
fn descend(blobs: Blobs, mut bytes: Vec<u8>) -> Result<Image> {
    for _ in 0..MAX_INDEX_DEPTH {
        match manifest::parse(&bytes, "the image's manifest")? {
            Document { manifests: Some(manifests), .. } => {
                bytes = blobs.document(&manifest::for_this_machine(&manifests)?.digest, true)?;
            }
            Document { config: Some(config), layers, .. } => {
                let file =
                    manifest::parse(&blobs.document(&config.digest, false)?, "the image's config")?;
                let digests = layers.into_iter().flatten().map(|layer| layer.digest).collect();
                return Ok(Image {
                    digest: Sha256::of(&bytes),
                    file,
                    layers: Layers::Blobs(blobs, digests),
                });
            }
            _ => break,
        }
    }
    Err(Error::new(
        "the image's manifest is of an old or unknown kind",
        "convert it with `skopeo copy`",
    ))
}

/// The manifest or index that a layout has under a tag; without one, its only one.
fn in_layout(folder: &Path, tag: Option<&str>) -> Result<Sha256> {
    let index = fs::File::open(folder.join("index.json"))
        .map_err(|error| Error::new(error.to_string(), "name the folder of an OCI layout"))?;
    let index: Document = manifest::parse(&read_document(index)?, "the layout's index.json")?;
    let mut entries = index.manifests.unwrap_or_default();
    let mut tags: Vec<String> =
        entries.iter().filter_map(|entry| entry.tag().map(Into::into)).collect();
    tags.dedup();
    if let Some(tag) = tag.or((tags.len() > 1).then_some(address::DEFAULT_TAG)) {
        entries.retain(|entry| entry.tag() == Some(tag));
    }
    if entries.is_empty() {
        let cause = format!("{} has the tags [{}]", folder.display(), tags.join(", "));
        return Err(Error::new(cause, "name one of them, as in oci:DIR:TAG"));
    }
    Ok(manifest::for_this_machine(&entries)?.digest.clone())
}

impl ImageSource {
    pub fn parse(text: &str) -> Result<Self, String> {
        Ok(Self { address: ImageAddress::parse(text)?, written: text.into() })
    }

    pub(crate) fn spec(&self) -> Spec {
        Spec::default().with("image", &self.written).with("arch", std::env::consts::ARCH)
    }

    fn open<'a>(&'a self, fetcher: &'a Fetcher, pinned: Option<&Sha256>) -> Result<Image<'a>> {
        let image = match &self.address {
            ImageAddress::Registry(reference) => {
                let registry = Registry::new(fetcher, reference, "pull")?;
                match pinned.or(reference.digest.as_ref()) {
                    Some(digest) => {
                        let blobs = Blobs::Registry(registry);
                        blobs.document(digest, true).and_then(|bytes| descend(blobs, bytes))?
                    }
                    None => {
                        let bytes = registry.manifest(&reference.tag)?;
                        descend(Blobs::Registry(registry), bytes)?
                    }
                }
            }
            ImageAddress::Layout { folder, tag } => {
                let folder = fetcher.project.join(folder);
                let digest =
                    pinned.cloned().map_or_else(|| in_layout(&folder, tag.as_deref()), Ok)?;
                let blobs = Blobs::Layout(folder);
                blobs.document(&digest, true).and_then(|bytes| descend(blobs, bytes))?
            }
            ImageAddress::Archive { file, name } => {
                let archive = DockerArchive::open(&fetcher.project.join(file), fetcher.store)?;
                let saved = archive.image(name.as_ref())?;
                let bytes = read_document(archive.file(&saved.config)?)?;
                let file = manifest::parse(&bytes, "the image's config")?;
                Image {
                    digest: Sha256::of(&bytes),
                    file,
                    layers: Layers::Saved(archive, saved.layers),
                }
            }
        };
        match pinned {
            Some(expected) if *expected != image.digest => Err(Error::WrongDigest {
                what: self.written.clone(),
                expected: expected.clone(),
                found: image.digest,
            }),
            _ if !image.file.platform.is_ours() => Err(manifest::foreign([&image.file.platform])),
            _ => Ok(image),
        }
    }

    /// The file that says which image a layout or an archive holds.
    pub(crate) fn local_path(&self, fetcher: &Fetcher) -> Option<PathBuf> {
        match &self.address {
            ImageAddress::Registry(_) => None,
            ImageAddress::Layout { folder, .. } => {
                Some(fetcher.project.join(folder).join("index.json"))
            }
            ImageAddress::Archive { file, .. } => Some(fetcher.project.join(file)),
        }
    }

    /// Whether a layout or an archive is here, and holds another image than the pinned one.
    pub(crate) fn has_changed(&self, fetcher: &Fetcher, pinned: &Sha256) -> Result<bool> {
        let Some(path) = self.local_path(fetcher) else { return Ok(false) };
        let digest = || Ok(self.open(fetcher, None)?.digest.to_string());
        let found = fetcher.memoized(&path, &format!("{:?}", self.spec()), digest)?;
        Ok(found.is_some_and(|found| found != pinned.to_string()))
    }

    pub(crate) fn identify(&self, fetcher: &Fetcher) -> Result<Identity> {
        self.open(fetcher, None)?.identity()
    }

    pub(crate) fn fetch(
        &self,
        fetcher: &Fetcher,
        pinned: Option<&Sha256>,
        similar: &[TreeId],
    ) -> Result<(Identity, Checkout)> {
        let image = self.open(fetcher, pinned)?;
        let mut import = Import::new(fetcher.store, fetcher.cancel)?;
        image.unpack(&mut import).map_err(|error| match error {
            Error::Store(mlb_store::Error::Cancelled) => error,
            Error::Store(error) => {
                Error::new(format!("cannot unpack {}: {error}", self.written), "check the image")
            }
            other => other,
        })?;
        Ok((image.identity()?, import.finish(similar)?))
    }
}

impl Image<'_> {
    fn identity(&self) -> Result<Identity> {
        let config = ImageConfig::from_json(self.file.config.clone().unwrap_or_default()).map_err(
            |error| {
                Error::new(format!("the image's config is not valid: {error}"), "build it again")
            },
        )?;
        Ok(Identity::Image { digest: self.digest.clone(), config: Box::new(config) })
    }

    /// Today's date must not shape a pinned tree, so the image's own stands in, if it tells the truth.
    fn far_ahead(&self) -> i64 {
        const YEAR: i64 = 365 * 24 * 60 * 60;
        const BEFORE_DOCKER: i64 = 42 * YEAR;
        let created = self.file.created.as_deref().unwrap_or_default();
        let created = chrono::DateTime::parse_from_rfc3339(created).map(|time| time.timestamp());
        created.ok().filter(|time| *time > BEFORE_DOCKER).map_or(i64::MAX, |time| time + YEAR)
    }

    fn unpack(&self, import: &mut Import) -> Result<()> {
        let at = Path::new("");
        let layering =
            Layering { at, has_whiteouts: true, owner: None, far_ahead: self.far_ahead() };
        match &self.layers {
            Layers::Blobs(Blobs::Registry(registry), digests) => {
                let downloads =
                    in_parallel(DOWNLOADS, digests, |(), digest| registry.blob(digest))?;
                for download in downloads {
                    layering.apply_file(&download.path, import)?;
                }
            }
            Layers::Blobs(Blobs::Layout(folder), digests) => {
                for digest in digests {
                    let path = folder.join(blob_path(digest));
                    check("a layer", Sha256::of_file(&path)?, digest)?;
                    layering.apply_file(&path, import)?;
                }
            }
            Layers::Saved(archive, names) => {
                let digests = self.file.rootfs.diff_ids.as_deref().unwrap_or_default();
                if names.len() != digests.len() {
                    return Err(Error::new(
                        "the archive lacks layers",
                        "write it with `docker save`",
                    ));
                }
                for (name, digest) in names.iter().zip(digests) {
                    let file = BufReader::with_capacity(256 << 10, archive.file(name)?);
                    let mut stream = Hashing::new(archive::decompressed(file)?);
                    layering.apply(&mut stream, import)?;
                    io::copy(&mut stream.by_ref().take(MAX_DOCUMENT), &mut io::sink())?;
                    check("a layer", stream.finish().1, digest)?;
                }
            }
        }
        Ok(())
    }
}
