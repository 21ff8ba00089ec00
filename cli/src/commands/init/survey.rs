//! Reads the files in a project's folder, and collects notes about them for the user.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use mlb_store::decode_text;

use crate::error::{CliError, Result};

const MAX_SIZE: u64 = 64 << 20;
/// The search for files stops after this many, as the project may also hold a data set.
const MAX_ENTRIES: usize = 50_000;

pub(super) struct Survey {
    pub(super) folder: PathBuf,
    /// Its path from the recipe's folder, which is empty but for a member of a workspace.
    pub(super) within: PathBuf,
    /// The files that the recipe is made from.
    pub(super) found: Vec<&'static str>,
    pub(super) notes: Vec<String>,
    files: OnceCell<Vec<PathBuf>>,
}

pub(super) struct TextFile {
    pub(super) text: String,
    pub(super) has_bom: bool,
}

impl Survey {
    pub(super) fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            within: PathBuf::new(),
            found: Vec::new(),
            notes: Vec::new(),
            files: OnceCell::new(),
        }
    }

    pub(super) fn has(&self, file: impl AsRef<Path>) -> bool {
        self.folder.join(file).is_file()
    }

    /// Gives the first of these files that exists, and adds it to `found`.
    pub(super) fn find(&mut self, files: &[&'static str]) -> Option<&'static str> {
        let file = files.iter().copied().find(|file| self.has(file));
        self.found.extend(file);
        file
    }

    pub(super) fn note(&mut self, note: impl Display) {
        let note = mlb_store::redact(&note.to_string());
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub(super) fn error_in(&self, file: impl AsRef<Path>, why: impl Display) -> CliError {
        let path = self.folder.join(file);
        let path = path.strip_prefix(".").unwrap_or(&path).display();
        CliError::usage(format!("cannot use {path}: {why}"))
            .hint("correct that, and run mlb init again")
    }

    pub(super) fn read(&self, file: impl AsRef<Path>) -> Result<TextFile> {
        if !self.has(&file) {
            return Err(self.error_in(file, "there is no such file"));
        }
        let mut bytes = Vec::new();
        let opened = std::fs::File::open(self.folder.join(&file));
        match opened.and_then(|opened| opened.take(MAX_SIZE + 1).read_to_end(&mut bytes)) {
            Err(error) => Err(self.error_in(file, error)),
            Ok(size) if size as u64 > MAX_SIZE => Err(self.error_in(file, "it is over 64 MiB")),
            Ok(_) => Ok(decode(&bytes)?),
        }
    }

    /// A file's text, or an empty one if there is no such file.
    pub(super) fn text_of(&self, file: &str) -> Result<String> {
        Ok(if self.has(file) { self.read(file)?.text } else { String::new() })
    }

    /// The project's files, nearest first, without those in hidden folders and environments.
    pub(super) fn files(&self) -> &[PathBuf] {
        self.files.get_or_init(|| {
            let (mut files, mut folders) = (Vec::new(), VecDeque::from([PathBuf::new()]));
            let mut seen = 0;
            while let Some(folder) = folders.pop_front().filter(|_| seen < MAX_ENTRIES) {
                let entries = self.folder.join(&folder).read_dir().into_iter().flatten().flatten();
                let mut entries = Vec::from_iter(entries.take(MAX_ENTRIES));
                entries.sort_by_key(|entry| entry.file_name());
                seen += entries.len();
                for entry in entries {
                    let name = entry.file_name();
                    if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                        files.push(folder.join(name));
                    } else if !name.as_encoded_bytes().starts_with(b".")
                        && !is_environment(&entry.path())
                    {
                        folders.push_back(folder.join(name));
                    }
                }
            }
            files
        })
    }

    /// Whether any file's name has one of these endings.
    pub(super) fn has_ending(&self, wanted: &[&str]) -> bool {
        let mut endings = self.files().iter().filter_map(|file| file.extension());
        endings.any(|ending| wanted.iter().any(|it| ending.eq_ignore_ascii_case(it)))
    }

    pub(super) fn folder_name(&self) -> Option<String> {
        Some(self.folder.canonicalize().ok()?.file_name()?.to_string_lossy().into_owned())
    }

    /// The names of the venvs and conda environments at the top of the project.
    pub(super) fn environments(&self) -> Vec<String> {
        let entries = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .filter(|entry| is_environment(&entry.path()))
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }
}

fn is_environment(folder: &Path) -> bool {
    ["pyvenv.cfg", "conda-meta"].iter().any(|mark| folder.join(mark).exists())
}

pub(super) fn is_on_path(program: &str) -> bool {
    let is_program =
        |file: std::fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|folder| folder.join(program).metadata().is_ok_and(is_program))
}

/// pip also reads UTF-16, which PowerShell's `>` writes, and files in a local encoding.
fn decode(bytes: &[u8]) -> io::Result<TextFile> {
    let lossy = |_| decode_text(String::from_utf8_lossy(bytes).as_bytes(), u64::MAX);
    Ok(TextFile {
        text: decode_text(bytes, u64::MAX).or_else(lossy)?,
        has_bom: matches!(bytes, [0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..]),
    })
}
