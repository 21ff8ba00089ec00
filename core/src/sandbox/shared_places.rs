//! The places outside mlb's own folders, in which a user may save files while an unconfined step runs.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;

use super::Request;
use super::ownership::{Clearing, Findings, Ownership};
use super::places::Claims;

pub(super) struct SharedPlaces {
    /// Each as it is written, and with the symlinks around it resolved, as the step's calls show it.
    places: Vec<(PathBuf, PathBuf)>,
    /// What is the step's goes here first, and then on like the content of any other place.
    pub(super) staging: PathBuf,
}

impl SharedPlaces {
    pub(super) fn of(claims: &Claims, request: &Request) -> io::Result<Self> {
        let with_real = |place: PathBuf| {
            let around = fs::canonicalize(place.parent().unwrap_or(&place))?;
            let real = around.join(place.file_name().unwrap_or_default());
            io::Result::Ok((place, real))
        };
        let places =
            claims.shared_with_user().into_iter().map(with_real).collect::<io::Result<_>>()?;
        let staging = request.scratch.join("staging");
        // Among a failed step's remains, an earlier shell may have left one.
        mlb_store::remove_all(&staging)?;
        Ok(Self { places, staging })
    }

    pub(super) fn track(&self) -> io::Result<Option<Ownership>> {
        let real: Vec<_> = self.places.iter().map(|(_, real)| real.clone()).collect();
        (!real.is_empty()).then(|| Ownership::new(real)).transpose()
    }

    /// Nothing can be saved in a place that is only a file or a symlink.
    pub(super) fn has_a_folder(&self) -> bool {
        self.places.iter().any(|(_, real)| real.is_dir() && !real.is_symlink())
    }

    /// `None` for a path in none of these places.
    pub(super) fn real(&self, path: &Path) -> Option<PathBuf> {
        self.places.iter().find_map(|(place, real)| {
            Some(real.iter().chain(path.strip_prefix(place).ok()?).collect())
        })
    }

    pub(super) fn staged(&self, real: &Path) -> PathBuf {
        self.staging.iter().chain(real.iter().skip(1)).collect()
    }

    /// What is the step's at the `wanted` targets is staged, and the rest of it is removed.
    pub(super) fn clear(
        &self,
        ownership: Ownership,
        wanted: &[(&Path, &PathBuf)],
        claims: &Claims,
    ) -> io::Result<Findings> {
        let wanted: Vec<_> = wanted.iter().filter_map(|(target, _)| self.real(target)).collect();
        ownership.clear(&Clearing {
            destination: &|path| {
                wanted.iter().any(|target| path.starts_with(target)).then(|| self.staged(path))
            },
            keeps_folder: &|path| {
                self.places.iter().any(|(place, real)| real == path && claims.was_there(place))
            },
        })
    }
}
