//! Writing a tree, or its difference from another, as a tar. The same trees always give the same bytes.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use mlb_store::{Cancel, Checkout, File, Meta, Node, Tree};
use tar::{EntryType, Header};

use crate::Error;
use crate::error::Result;
use crate::oci::layer::{WHITEOUT, XATTR};

/// The size of a header's fields for a name and a link.
const FIELD: usize = 100;

pub(super) struct TarWriter<'a, W: Write> {
    builder: tar::Builder<W>,
    /// The folders on disk that hold the files, each with its path in the tree. Later ones cover earlier
    /// ones.
    checkouts: &'a [(PathBuf, &'a Checkout)],
    cancel: &'a Cancel,
    first_names: HashMap<File, PathBuf>,
}

impl<'a, W: Write> TarWriter<'a, W> {
    pub(super) fn new(out: W, checkouts: &'a [(PathBuf, &Checkout)], cancel: &'a Cancel) -> Self {
        Self { builder: tar::Builder::new(out), checkouts, cancel, first_names: HashMap::new() }
    }

    pub(super) fn whole(mut self, tree: &Tree) -> Result<W> {
        self.folder(Path::new(""), None, tree, false)?;
        Ok(self.builder.into_inner()?)
    }

    pub(super) fn layer(mut self, below: &Tree, tree: &Tree) -> Result<W> {
        self.folder(Path::new(""), Some(below), tree, true)?;
        Ok(self.builder.into_inner()?)
    }

    fn folder(
        &mut self,
        path: &Path,
        below: Option<&Tree>,
        tree: &Tree,
        is_layer: bool,
    ) -> Result<()> {
        for (name, _) in below.into_iter().flat_map(Tree::children) {
            if tree.child(name).is_none() {
                let whiteout = [WHITEOUT.as_bytes(), name.as_os_str().as_bytes()].concat();
                let path = path.join(std::ffi::OsStr::from_bytes(&whiteout));
                let header = self.header(&path, EntryType::Regular, &Meta::plain(0, 0), b"")?;
                self.append(header, io::empty())?;
            }
        }
        for (name, node) in tree.children() {
            let (path, old) = (path.join(name), below.and_then(|below| below.child(name)));
            if is_layer && name.as_os_str().as_bytes().starts_with(WHITEOUT.as_bytes()) {
                let cause =
                    format!("a layer cannot hold /{}, whose name means a removal", path.display());
                return Err(Error::new(cause, "rename or `exclude` it"));
            }
            if old != Some(node) {
                self.cancel.check()?;
                self.entry(&path, node)?;
                if let Node::Folder(inner) = node {
                    let old = old.and_then(Node::as_folder).map(|old| &**old);
                    self.folder(&path, old, inner, is_layer)?;
                }
            }
        }
        Ok(())
    }

    fn entry(&mut self, path: &Path, node: &Node) -> io::Result<()> {
        let first_name;
        let (kind, link) = match node {
            Node::Folder(_) => (EntryType::Directory, &[][..]),
            Node::File(file) => {
                let Some(first) = self.first_names.get(file) else { return self.file(path, file) };
                first_name = first.clone();
                (EntryType::Link, first_name.as_os_str().as_bytes())
            }
            Node::Symlink(link) => (EntryType::Symlink, &*link.target),
            Node::Fifo(_) => (EntryType::Fifo, &[][..]),
            Node::CharDevice(_) => (EntryType::Char, &[][..]),
            Node::BlockDevice(_) => (EntryType::Block, &[][..]),
        };
        let mut header = self.header(path, kind, node.meta(), link)?;
        if let Node::CharDevice(device) | Node::BlockDevice(device) = node {
            header.set_device_major(device.major)?;
            header.set_device_minor(device.minor)?;
        }
        self.append(header, io::empty())
    }

    fn file(&mut self, path: &Path, file: &File) -> io::Result<()> {
        if file.link_label.is_some() {
            self.first_names.insert(file.clone(), path.to_owned());
        }
        let in_checkout = |(place, checkout): &(PathBuf, &Checkout)| {
            Some(checkout.path.join(path.strip_prefix(place).ok()?))
        };
        let source = self.checkouts.iter().rev().find_map(in_checkout).unwrap_or_default();
        let content = BufReader::with_capacity(256 << 10, fs_err::File::open(source)?);
        let mut header = self.header(path, EntryType::Regular, &file.meta, b"")?;
        header.set_size(file.blob.size);
        self.append(header, content.take(file.blob.size))
    }

    /// Makes an entry's header, and at once writes what does not fit into it as PAX records. Names are
    /// copied in by hand, since the tar crate's setters may normalise them.
    fn header(
        &mut self,
        path: &Path,
        kind: EntryType,
        meta: &Meta,
        link: &[u8],
    ) -> io::Result<Header> {
        let name = [path.as_os_str().as_bytes(), if kind.is_dir() { b"/" } else { b"" }].concat();
        let xattrs = meta.xattrs.iter();
        let mut records: Vec<(String, &[u8])> = xattrs
            .map(|(name, value)| (format!("{XATTR}{}", String::from_utf8_lossy(name)), &**value))
            .collect();
        let mut header = Header::new_ustar();
        let fields = header.as_old_mut();
        for (key, text, field) in
            [("path", &*name, &mut fields.name), ("linkpath", link, &mut fields.linkname)]
        {
            let len = text.len().min(FIELD);
            field[..len].copy_from_slice(&text[..len]);
            records.extend((text.len() > FIELD).then(|| (key.into(), text)));
        }
        header.set_entry_type(kind);
        header.set_mode(meta.mode);
        header.set_uid(meta.uid.into());
        header.set_gid(meta.gid.into());
        header.set_mtime(meta.mtime.max(0) as u64);
        header.set_size(0);
        self.builder
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), *value)))?;
        Ok(header)
    }

    fn append(&mut self, mut header: Header, content: impl Read) -> io::Result<()> {
        header.set_cksum();
        self.builder.append(&header, content)
    }
}
