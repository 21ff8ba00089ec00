//! Getting an output's files, as far as they are needed.

use std::cell::LazyCell;
use std::path::PathBuf;
use std::time::Duration;

use mlb_store::{Checkout, Direction, Presence, StepLabel, TreeId};

use super::{Binding, CacheTiers, Subject};
use crate::error::Failure;
use crate::key::Query;
use crate::report::{Event, Status};

/// How near an output's files have to be. Each also serves for those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// It is enough that a remote has them.
    Anywhere,
    /// They may be fetched as they are read.
    Readable,
    Here,
    /// They are here as one folder, and not as layers.
    Folder,
}

impl Reach {
    pub(crate) fn is_met_by(self, checkout: &Checkout) -> bool {
        match self {
            Self::Anywhere | Self::Readable => true,
            Self::Here => checkout.lazy_files().is_none(),
            Self::Folder => checkout.folder().is_some(),
        }
    }
}

/// Where an output's files were found.
#[allow(clippy::large_enum_variant, reason = "it is only returned, and never kept")]
pub(crate) enum Content {
    Here(Binding),
    /// A remote has them, and no download was asked for.
    OnRemote,
    Missing,
}

impl CacheTiers<'_> {
    /// Gets or finds an output's files. They need not be downloaded where the tree `base` has them.
    pub(crate) fn fetch(
        &self,
        subject: &Subject,
        bound: &Binding,
        base: Option<TreeId>,
        need: Reach,
    ) -> Result<Content, Failure> {
        let (here, tree) =
            (|it, status| Content::Here(bound.clone().with_checkout(it, status)), bound.tree());
        let stored = || match &bound.checkout {
            // To make a folder checks the layers anyway.
            Some(known)
                if need == Reach::Folder
                    && known.lazy_files().is_none()
                    && let Ok(flat) = self.store.flattened(known) =>
            {
                Ok(Presence::Whole(flat))
            }
            _ if need == Reach::Folder => self.store.flat_checkout(tree),
            _ => self.store.checkout(tree),
        };
        match stored()? {
            Presence::Whole(checkout) if need.is_met_by(&checkout) => return Ok(here(checkout, bound.status)),
            Presence::Edited => self.reporter.warn(format!(
                "the stored output of `{}` was edited, and is replaced; use -o for a copy to work in",
                subject.title
            )),
            _ => {}
        }
        // Layers that were built here may lie over a tree that only a remote has.
        let candidates = self.store.lowest_layer_of(tree).into_iter().chain([tree]);
        let status = if bound.status == Status::Built { Status::Built } else { Status::Remote };
        let worth = bound.result.as_ref().map(|it| Duration::from_millis(it.record.build_millis));
        for lowest in candidates {
            let found = match need {
                Reach::Anywhere if lowest == tree && self.is_on_a_remote(tree)? => {
                    return Ok(Content::OnRemote);
                }
                Reach::Anywhere => None,
                Reach::Readable => self.open_lazily(worth, subject, lowest)?,
                Reach::Here | Reach::Folder => self.pull_worth(worth, subject, lowest, base)?,
            };
            match found {
                Some(checkout) if lowest == tree => return Ok(here(checkout, status)),
                Some(_) if let Presence::Whole(checkout) = stored()? => {
                    return Ok(here(checkout, status));
                }
                _ => {}
            }
        }
        Ok(Content::Missing)
    }

    /// For a step whose output's files are lost. A remote may have another output for the same key.
    pub(crate) fn fetch_other_output(
        &self,
        subject: &Subject,
        (query, lost): (&Query, &Binding),
        base: Option<TreeId>,
    ) -> Result<Content, Failure> {
        for remote in self.remotes {
            let Some(other) = self.or_miss(self.result_on(remote, query))? else { continue };
            if other.record.output == lost.output {
                let (name, title) = (remote.name(), &subject.title);
                self.note_pull_error(Failure::new(format!(
                    "remote {name} has a result for `{title}`, but not its content"
                )));
            } else if let Some(checkout) = self.pull(subject, other.record.output.own.tree, base)? {
                self.store.put_result(&other)?;
                let binding = Binding::of_result(other, Status::Remote);
                return Ok(Content::Here(binding.with_checkout(checkout, Status::Remote)));
            }
        }
        Ok(Content::Missing)
    }

    /// Downloads a tree from the first remote that has it whole.
    pub(crate) fn pull(
        &self,
        subject: &Subject,
        tree: TreeId,
        base: Option<TreeId>,
    ) -> Result<Option<Checkout>, Failure> {
        self.pull_worth(None, subject, tree, base)
    }

    /// `worth` is how long the tree took to build.
    fn pull_worth(
        &self,
        worth: Option<Duration>,
        Subject { title, label }: &Subject,
        tree: TreeId,
        base: Option<TreeId>,
    ) -> Result<Option<Checkout>, Failure> {
        let meter = self.meter(Direction::Down, title);
        let similar = LazyCell::new(|| {
            let earlier = self.earlier_trees(label).into_iter().chain(base);
            Vec::from_iter(earlier.flat_map(|tree| self.store.layers_of(tree)))
        });
        for remote in self.remotes {
            let pulled = remote.worth(worth).pull(self.store, tree, &similar, &meter, self.cancel);
            if let Some(checkout) = self.or_miss(pulled)? {
                self.reporter.send(Event::Downloaded { title, remote: &remote.name() });
                return Ok(Some(checkout));
            }
        }
        Ok(None)
    }

    /// Makes a tree readable from the remotes that have it.
    pub(super) fn open_lazily(
        &self,
        worth: Option<Duration>,
        subject: &Subject,
        tree: TreeId,
    ) -> Result<Option<Checkout>, Failure> {
        for (position, remote) in self.remotes.iter().enumerate() {
            let others = &self.remotes[position + 1..];
            let opened = remote.worth(worth).open_lazily(self.store, tree, others, self.cancel);
            if let Some(checkout) = self.or_miss(opened)? {
                return Ok(Some(checkout));
            }
        }
        self.pull_worth(worth, subject, tree, None)
    }

    /// What a step has last read of the lazy tree at a place. Errors are dropped, as they only cost time.
    pub(crate) fn earlier_reads(&self, reader: &StepLabel, place: &str) -> Vec<(PathBuf, u64)> {
        let mut known =
            self.remotes.iter().filter_map(|it| it.earlier_reads(reader, place).ok()?);
        known.next().unwrap_or_default()
    }

    pub(crate) fn record_reads(&self, reader: &StepLabel, place: &str, reads: &[(PathBuf, u64)]) {
        for remote in self.remotes.iter().filter(|remote| remote.is_writable()) {
            let _ = remote.until(self.cancel).record_reads(reader, place, reads);
        }
    }
}
