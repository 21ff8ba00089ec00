//! Entry points for fuzzing what sources are read from: no input may make its reader panic, take much
//! memory, or write outside the store. The unit tests and `cargo fuzz` both call these.

#[cfg(test)]
mod tests;

use std::io::{self, Cursor, Read, Write};
use std::path::Path;

use fs_err as fs;
use mlb_store::cloud::Variables;
use mlb_store::fuzz::Target;
use mlb_store::{Cancel, Checkout, Import, Store, Tree, Trust};

use crate::error::Result;
use crate::oci::frames::NewFrames;
use crate::oci::image::Image;
use crate::oci::manifest::blob_path;
use crate::{
    Declared, Dockerignore, Ecosystem, Fetcher, Form, Globs, ImageAddress, InstalledOnto, Layering,
    List, Lock, PackageSource, PathPattern, Prefix, PythonVersion, Sha256, Unpacked, archive,
};

pub const TARGETS: &[Target] = &[
    ("locks", locks),
    ("ignore_files", ignore_files),
    ("netrc_files", netrc_files),
    ("requirements", package_lists),
    ("python_locks", package_lists),
    ("conda_lists", package_lists),
    ("archives", archives),
    ("tar_streams", tar_streams),
    ("layers", layers),
    ("image_names", image_names),
    ("image_manifests", image_manifests),
    ("docker_archives", docker_archives),
    ("wheels", wheels),
    ("conda_packages", conda_packages),
];

/// Parts the files of an input that stands for several.
const NEXT_FILE: u8 = b'\x0c';

/// Splits an input into files, each with its name in its first line.
fn files_in(bytes: &[u8]) -> impl Iterator<Item = (&str, &[u8])> {
    bytes.split(|byte| *byte == NEXT_FILE).filter_map(|file| {
        let end = memchr::memchr(b'\n', file)?;
        Some((str::from_utf8(&file[..end]).ok()?, &file[end + 1..]))
    })
}

/// Gives `read` a fetcher that is offline, with an empty store and project. Beside those lies the
/// folder `outside`, which must stay empty.
fn with_fetcher(read: impl FnOnce(&Fetcher) -> Result<Option<Checkout>>) -> bool {
    let (folder, variables, cancel) =
        (tempfile::tempdir().unwrap(), Variables::default(), Cancel::default());
    let [store, project, outside] = ["store", "project", "outside"]
        .map(|name| folder.path().canonicalize().unwrap().join(name));
    [&project, &outside].into_iter().try_for_each(fs::create_dir).unwrap();
    let store = Store::open(&store, Trust::default()).unwrap();
    let outcome = read(&Fetcher::new(&store, &variables, &project, true, &cancel));
    if let Ok(Some(Checkout { tree, .. })) = &outcome {
        assert_eq!(Tree::from_bytes(&tree.to_bytes()).as_ref(), Some(tree));
        assert_eq!(store.verify(false).unwrap().problems, [""; 0]);
    }
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    outcome.is_ok()
}

fn locks(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let Ok(lock) = Lock::parse(&text).or_else(|_| Lock::parse_conflicted(&text)) else {
        return false;
    };
    assert_eq!(Lock::parse(&lock.render().unwrap()), Ok(lock));
    true
}

/// The first line is a path, and the rest are patterns, for Docker and for a recipe's `exclude`.
fn ignore_files(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let (path, patterns) = text.split_once('\n').unwrap_or_default();
    let path = crate::clean_parts(path).join("/");
    let path = Path::new(&path);
    if let Ok(globs) = Globs::new(patterns.lines().map(String::from).collect()) {
        globs.matches(path, false);
    }
    if let Ok(pattern) = PathPattern::new(patterns) {
        assert!(pattern.expand(|_| path.iter().take(1).map(Into::into).collect()).len() <= 1);
    }
    let Ok(ignore) = Dockerignore::parse(patterns) else { return false };
    assert!(ignore.ignores(path) || ignore.spares_some_of(path));
    true
}

fn netrc_files(bytes: &[u8]) -> bool {
    crate::http::netrc::login(&String::from_utf8_lossy(bytes), "host").is_some()
}

/// The first file is the list, which is read as either kind of source. Its name tells its format.
fn package_lists(bytes: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().canonicalize().unwrap();
    for (name, content) in files_in(bytes).filter(|(name, _)| crate::pin::is_file_name(name)) {
        // A name may be too long.
        let _ = fs::write(project.join(name), content);
    }
    let (name, _) = files_in(bytes).next().unwrap_or_default();
    let is_read = |ecosystem| {
        let list = List::File { written: name.into(), path: name.into() };
        let (form, glibc, environment) = (Form::Files, 28, None);
        let source =
            Declared::Packages(PackageSource { ecosystem, form, list, glibc, environment });
        source.load(&project, true).map(|upstream| upstream.spec()).is_ok()
    };
    let is_of_conda =
        is_read(Ecosystem::Conda { channels: Vec::new(), place: "/p".into(), cuda: None });
    is_read(Ecosystem::Pypi {
        workspace: false,
        onto: InstalledOnto::with_python(PythonVersion::parse("3.12")),
        python_of_host: false,
        index: None,
        deps: true,
        extras: Vec::new(),
        groups: None,
    }) || is_of_conda
}

/// Repairs the tar headers' checksums, or nearly every mutation would be rejected for those alone.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    bytes
}

fn import(bytes: &[u8], read: impl FnOnce(&Fetcher, &Path, &mut Import) -> Result<()>) -> bool {
    with_fetcher(|fetcher| {
        let file = fetcher.project.join("archive");
        fs::write(&file, with_checksums(bytes))?;
        let mut import = Import::new(fetcher.store, fetcher.cancel)?;
        read(fetcher, &file, &mut import)?;
        Ok(Some(import.finish(&[]).unwrap()))
    })
}

fn archives(bytes: &[u8]) -> bool {
    import(bytes, |_, file, import| Ok(archive::unpack(file, 0, import)?))
}

/// Reads only the start of each file, since a few bytes may stand for gigabytes of a sparse one.
fn tar_streams(bytes: &[u8]) -> bool {
    const ENOUGH: u64 = 1 << 16;
    let bytes = with_checksums(bytes);
    let Ok(stream) = archive::decompressed(&bytes[..]) else { return false };
    let read = archive::each_entry(stream.take(ENOUGH), archive::Ending::Any, |entry| {
        let expected = entry.size().min(ENOUGH);
        assert_eq!(io::copy(&mut entry.take(ENOUGH), &mut io::sink())?, expected);
        Ok(())
    });
    read.is_ok()
}

fn layers(bytes: &[u8]) -> bool {
    let far_ahead = mlb_store::far_ahead();
    let layering = Layering { at: Path::new(""), has_whiteouts: true, owner: None, far_ahead };
    // The layer is applied twice, so that its symlinks and whiteouts meet existing entries.
    import(bytes, |_, file, import| Ok((0..2).try_for_each(|_| layering.apply_file(file, import))?))
}

fn image_names(bytes: &[u8]) -> bool {
    let address = ImageAddress::parse(&String::from_utf8_lossy(bytes));
    if let Ok(ImageAddress::Registry(reference)) = &address {
        let shown = reference.to_string();
        assert_eq!(crate::Reference::parse(&shown).unwrap().to_string(), shown);
    }
    address.is_ok()
}

fn unpack_image(fetcher: &Fetcher, address: &str, import: &mut Import) -> Result<()> {
    let address = ImageAddress::parse(address).unwrap();
    let image = Image::open(fetcher, &address, None)?;
    image.check_platform()?;
    image.config()?.members();
    image.unpack(import, &mut NewFrames::new(fetcher)?)
}

/// The input is a layout's JSON documents, with its index last. In each, `@N` stands for the digest
/// of the Nth one before it, and `@0` for that of an empty layer.
fn image_manifests(bytes: &[u8]) -> bool {
    import(b"", |fetcher, _, import| {
        let mut blobs = vec![vec![0; 1024]];
        for document in bytes.split(|byte| *byte == NEXT_FILE).take(9) {
            let mut text = String::from_utf8_lossy(document).into_owned();
            for (number, blob) in blobs.iter().enumerate() {
                text = text.replace(&format!("@{number}"), &format!("sha256:{}", Sha256::of(blob)));
            }
            fs::write(fetcher.project.join("index.json"), &text)?;
            blobs.push(text.into());
        }
        fs::create_dir_all(fetcher.project.join("blobs/sha256"))?;
        for blob in &blobs {
            fs::write(fetcher.project.join(blob_path(&Sha256::of(blob))), blob)?;
        }
        unpack_image(fetcher, "oci:.", import)
    })
}

fn docker_archives(bytes: &[u8]) -> bool {
    import(bytes, |fetcher, _, import| unpack_image(fetcher, "docker-archive:archive", import))
}

/// Unpacks a package, and installs it into a venv, and then again over itself.
fn install(name: &str, package: &[u8], add: fn(&mut Prefix, &Unpacked) -> Result<()>) -> bool {
    with_fetcher(|fetcher| {
        let file = fetcher.project.join(name);
        fs::write(&file, package)?;
        let files = fetcher.unpack_package(name, &file)?;
        let package = Unpacked::new(name, None, files);
        let (mut venv, settings) =
            (Import::new(fetcher.store, fetcher.cancel)?, b"version = 3.12.0");
        venv.file(Path::new("pyvenv.cfg"), 0o644, settings.len() as u64, &mut &settings[..])?;
        let installed = (0..2).try_fold(venv.finish(&[])?, |base, _| {
            let mut prefix = Prefix::new(fetcher, "/env", Some(&base))?;
            add(&mut prefix, &package)?;
            prefix.finish(&[])
        });
        installed.map(Some)
    })
}

/// A zip of these files. Mutating a real one would only break its checksums, as `archives` does.
fn zip_of<'a>(files: impl Iterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored = zip::CompressionMethod::Stored;
    let options = zip::write::SimpleFileOptions::default().compression_method(stored);
    for (name, content) in files.filter(|(name, _)| name.len() <= u16::MAX.into()) {
        if writer.start_file(name, options).is_ok() {
            writer.write_all(content).unwrap();
        }
    }
    writer.finish().unwrap().into_inner()
}

fn wheels(bytes: &[u8]) -> bool {
    install("a-1-py3-none-any.whl", &zip_of(files_in(bytes)), |prefix, wheel| {
        wheel.requirements()?;
        prefix.add_wheel(wheel)
    })
}

/// A file whose content begins with `>` becomes a symlink.
fn conda_packages(bytes: &[u8]) -> bool {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in files_in(bytes).filter(|(name, _)| name.len() <= 100) {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let target = content.strip_prefix(b">");
        let is_link = target.is_some_and(|target| header.set_link_name_literal(target).is_ok());
        let content = if is_link { &[] } else { content };
        header.set_entry_type(if is_link {
            tar::EntryType::Symlink
        } else {
            tar::EntryType::Regular
        });
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content).unwrap();
    }
    let files = builder.into_inner().unwrap();
    let package = zip_of([("pkg-a.tar.zst", &files[..])].into_iter());
    install("a-1-0.conda", &package, |prefix, package| prefix.add_conda(&[package]))
}
