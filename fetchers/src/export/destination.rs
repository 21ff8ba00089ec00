//! Where an export goes. Each file appears whole or not at all.

use std::fs::{DirEntry, ReadDir};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::{EPOCH, in_parallel};
use serde_json::{Value, json};

use super::{Blob, Image};
use crate::error::Result;
use crate::oci::address::{BadImageName, DEFAULT_TAG};
use crate::oci::manifest::{INDEX, MANIFEST, TAG_ANNOTATION, blob_path, read_document};
use crate::oci::registry::Registry;
use crate::{Error, Fetcher, ImageAddress, Reference};

const LAYOUT_MARKER: &str = "oci-layout";
const LAYOUT_VERSION: &str = r#"{"imageLayoutVersion":"1.0.0"}"#;
const UPLOADS: usize = 4;

#[derive(Clone, Debug)]
pub enum Destination {
    Tarball(PathBuf),
    Image(ImageAddress),
}

#[derive(Debug, thiserror::Error)]
pub enum BadDestination {
    #[error("write FILE.tar.zst, oci:DIR, docker-archive:FILE or docker://NAME")]
    UnknownForm,
    #[error(transparent)]
    Name(#[from] BadImageName),
    #[error("an exported image gets a tag, so leave out the digest")]
    HasDigest,
    #[error("a tag has only letters, digits and `-._:@+/`")]
    Tag,
    #[error("it is there and is no OCI layout; name a new or empty folder")]
    NotALayout,
    #[error("it is there and is not a file")]
    NotAFile,
}

impl Destination {
    /// Also looks at what is there already, so that a wrong path fails before anything is built.
    pub fn parse(text: &str) -> Result<Self, BadDestination> {
        let is_image =
            ["oci:", "docker-archive:", "docker://"].iter().any(|form| text.starts_with(form));
        let destination = match is_image {
            true => Self::Image(ImageAddress::parse(text)?),
            false if text.ends_with(".tar.zst") => Self::Tarball(text.into()),
            false => return Err(BadDestination::UnknownForm),
        };
        match &destination {
            Self::Image(
                ImageAddress::Registry(name) | ImageAddress::Archive { name: Some(name), .. },
            ) if name.digest.is_some() => Err(BadDestination::HasDigest),
            Self::Image(ImageAddress::Layout { tag: Some(tag), .. })
                if !tag.chars().all(|c| c.is_ascii_alphanumeric() || "-._:@+/".contains(c)) =>
            {
                Err(BadDestination::Tag)
            }
            Self::Image(ImageAddress::Layout { folder, .. }) => {
                let is_empty = |entries: ReadDir| entries.flatten().all(|it| is_unfinished(&it));
                let is_usable = !folder.exists()
                    || folder.join(LAYOUT_MARKER).exists()
                    || folder.read_dir().is_ok_and(is_empty);
                if is_usable { Ok(destination) } else { Err(BadDestination::NotALayout) }
            }
            _ if destination.path().is_some_and(|file| file.exists() && !file.is_file()) => {
                Err(BadDestination::NotAFile)
            }
            _ => Ok(destination),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Tarball(path)
            | Self::Image(
                ImageAddress::Layout { folder: path, .. }
                | ImageAddress::Archive { file: path, .. },
            ) => Some(path),
            Self::Image(ImageAddress::Registry(_)) => None,
        }
    }
}

const UNFINISHED: &str = ".mlb-export";

fn is_unfinished(entry: &DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(UNFINISHED.as_bytes())
}

/// Writes a temporary file beside `path`, and then renames it to `path`.
pub(super) fn replace<T>(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    let path = mlb_store::resolve(path)?;
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)?;
    // Remove what killed exports left. A running one locks its file before it writes, so a file that has
    // bytes and no lock is abandoned.
    for entry in folder.read_dir()?.flatten().filter(is_unfinished) {
        let is_abandoned = |file: std::fs::File| {
            file.metadata().is_ok_and(|found| found.len() > 0) && file.try_lock().is_ok()
        };
        if std::fs::File::open(entry.path()).is_ok_and(is_abandoned) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(UNFINISHED).permissions(PermissionsExt::from_mode(0o666));
    let file = builder.tempfile_in(folder)?;
    let _ = file.as_file().lock();
    let mut out = BufWriter::with_capacity(256 << 10, file.as_file());
    let answer = write(&mut out)?;
    out.into_inner().map_err(io::Error::from)?.sync_all()?;
    mlb_store::crash_point("export written");
    file.persist(&path).map_err(|failed| failed.error)?;
    Ok(answer)
}

/// An `index.json` with the image under `tag`, and those of the `others` that have another tag.
fn index(image: &Image, tag: &str, mut others: Vec<Value>) -> Value {
    let mut entry = image.manifest.descriptor(MANIFEST);
    entry["annotations"] = json!({TAG_ANNOTATION: tag});
    others.retain(|other| other["annotations"][TAG_ANNOTATION] != tag);
    others.push(entry);
    json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": others})
}

pub(super) fn write_layout(image: &Image, folder: &Path, tag: Option<&str>) -> Result<()> {
    let write = |name: &str, text: &str| {
        replace(&folder.join(name), |out| Ok(out.write_all(text.as_bytes())?))
    };
    write(LAYOUT_MARKER, LAYOUT_VERSION)?;
    for blob in image.blobs() {
        let path = folder.join(blob_path(&blob.digest));
        if !crate::Sha256::of_file(&path).is_ok_and(|found| found == blob.digest) {
            replace(&path, |out| Ok(io::copy(&mut fs::File::open(&blob.path)?, out)?))?;
        }
    }
    // Parallel exports keep each other's tags, where the filesystem can lock a folder.
    let guard = fs::File::open(folder)?;
    let _ = guard.lock();
    let path = folder.join("index.json");
    let mut others = Vec::new();
    if path.exists() {
        let bytes = read_document(fs::File::open(&path)?)?;
        let old: Value = serde_json::from_slice(&bytes).map_err(|error| {
            Error::new(format!("{} cannot be read: {error}", path.display()), "name another folder")
        })?;
        others = old["manifests"].as_array().cloned().unwrap_or_default();
    }
    write("index.json", &index(image, tag.unwrap_or(DEFAULT_TAG), others).to_string())
}

/// Writes an archive for `docker load`. Like those of `docker save`, it is also an OCI layout.
pub(super) fn write_archive(image: &Image, file: &Path, name: Option<&Reference>) -> Result<()> {
    let path_of = |blob: &Blob| blob_path(&blob.digest);
    let manifest = json!([{
        "Config": path_of(&image.config),
        "RepoTags": name.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "Layers": image.layers.iter().map(path_of).collect::<Vec<_>>(),
    }]);
    let mut index = index(image, name.map_or(DEFAULT_TAG, |name| &name.tag), Vec::new());
    if let Some(name) = name {
        index["manifests"][0]["annotations"]["io.containerd.image.name"] = name.to_string().into();
    }
    replace(file, |out| {
        let mut builder = tar::Builder::new(out);
        let mut append = |name: &str, size: u64, content: &mut dyn io::Read| {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(EPOCH as u64);
            header.set_size(size);
            builder.append_data(&mut header, name, content)
        };
        let mut written = std::collections::BTreeSet::new();
        for blob in image.blobs().filter(|blob| written.insert(&blob.digest)) {
            append(&path_of(blob), blob.size, &mut fs::File::open(&blob.path)?)?;
        }
        let texts = [
            ("index.json", index.to_string()),
            ("manifest.json", manifest.to_string()),
            (LAYOUT_MARKER, LAYOUT_VERSION.into()),
        ];
        for (name, text) in texts {
            append(name, text.len() as u64, &mut text.as_bytes())?;
        }
        Ok(builder.finish()?)
    })
}

/// Uploads the image, and gives how many bytes were sent.
pub(super) fn push(image: &Image, fetcher: &Fetcher, reference: &Reference) -> Result<u64> {
    let registry = Registry::new(fetcher, reference, "pull,push")?;
    let send =
        |blob: &Blob| Ok(if registry.put_blob(&blob.digest, &blob.path)? { blob.size } else { 0 });
    // The config goes first and alone, so that only one request has to find the scheme and log in.
    let config = send(&image.config)?;
    let layers = in_parallel(UPLOADS, &image.layers, |(), layer| -> Result<u64> { send(layer) })?;
    registry.put_manifest(&fs::read(&image.manifest.path)?)?;
    Ok(config + layers.iter().sum::<u64>() + image.manifest.size)
}
