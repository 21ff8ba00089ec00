//! Folder caches. One is a tree in the store, a snapshot, with the folder under `files` and its ledger
//! beside that. A step gets it like a base, and what it leaves is the next snapshot.
//!
//! A folder of downloads is shared by all steps. A build folder serves only the same command, and only
//! while its tool is known to track every change to the inputs. A Dockerfile's cache mount also carries
//! files from one `RUN` to the next, so each `RUN` can fall back on what the one before it left.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use fs_err as fs;
use mlb_store::{
    CacheSettings, Capture, Checkout, Derivation, Draft, EPOCH, FAR_FUTURE, Import, Key, LONG_AGO,
    Meta, Metadata, MetadataTable, Node, Tree, now_seconds,
};

use super::attempt_dir::AttemptDir;
use super::host_caches::HostFolder;
use super::secrets::Secrets;
use super::{Failure, Job};
use crate::caches::kind::{Kind, built_packages};
use crate::caches::ledger::Ledger;
use crate::caches::tracking::{BuildFolder, Inputs};
use crate::caches::{self, Tool};
use crate::dockerfile::action::{Action, RunMount};
use crate::host::guard;
use crate::recipe::cache::Settings;
use crate::sandbox::{self, Access, Confinement, Mount, OUTPUT, Source};

const DEFAULT_MAX_SIZE: u64 = 10 << 30;
pub(super) const FILES: &str = "files";
pub(super) const LEDGER: &str = ".mlb-inputs";
/// The facts that hold files, which the ledger compares one by one.
const OF_INPUTS: [&str; 4] = ["input ", "base", "files ", ".dockerignore"];
const BUILD_TOOLS: [&str; 5] = ["make", "ninja", "cmake", "meson", "setup.py"];

pub(super) struct FolderCache {
    pub(super) name: String,
    pub(super) target: String,
    pub(super) kind: Kind,
    pub(super) settings: Settings,
    access: Access,
    is_read_only: bool,
    is_mount: bool,
    /// It gets nothing from an earlier run.
    pub(super) starts_afresh: bool,
    /// The key of the last `RUN` above that writes to this mount, if that may hold more than downloads.
    earlier_writer: Option<Key>,
    /// Snapshots that serve any command are filed under this.
    pub(super) shared: Derivation,
    /// Those of a build folder are filed under this.
    pub(super) own: Derivation,
}

/// The folder caches of one attempt.
#[derive(Default)]
pub(super) struct CacheMounts<'a> {
    pub(super) mounts: Vec<Mount>,
    /// The inputs that must look new.
    pub(super) times: BTreeMap<PathBuf, i64>,
    snapshots: Vec<(&'a FolderCache, PathBuf, Checkout)>,
    host_folders: Vec<HostFolder>,
}

impl CacheMounts<'_> {
    /// The folders that the sandbox must leave, whatever becomes of the step.
    pub(super) fn kept(&self) -> Vec<PathBuf> {
        self.snapshots.iter().map(|(_, folder, _)| folder.clone()).collect()
    }
}

impl FolderCache {
    /// A snapshot that stays on this machine then stands in for its `path`.
    pub(super) fn keep_off_the_host(&mut self) {
        if self.settings.path.take().is_some() {
            self.settings.limits = CacheSettings { max_size: Some(u64::MAX), is_private: true };
        }
    }

    /// A later `RUN` starts from what the earlier one left, so its snapshots are apart for each.
    fn after_writer(&self, snapshots: &Derivation) -> Derivation {
        let mut derivation = snapshots.clone();
        self.earlier_writer.iter().for_each(|key| derivation.set("follows", key));
        derivation
    }
}

/// A snapshot's folder, with the files in it and the newest of their times.
fn contents(snapshot: &Checkout) -> (PathBuf, Vec<PathBuf>, i64) {
    let folder = snapshot.tree.child(FILES.as_ref()).and_then(Node::as_folder);
    let files = folder.map(|folder| folder.files()).unwrap_or_default();
    let times = files.iter().map(|(_, file)| file.meta.mtime).filter(|time| *time < FAR_FUTURE);
    let newest = times.max().unwrap_or(0);
    (snapshot.path.join(FILES), files.into_iter().map(|(path, _)| path).collect(), newest)
}

pub(super) fn read_ledger(folder: &Path) -> Option<Ledger> {
    Tree::from_bytes(&fs::read(folder.join(LEDGER)).ok()?).map(Ledger)
}

impl Job<'_> {
    pub(super) fn cache_settings(&self, name: &str) -> Settings {
        self.cache_settings.get(name).cloned().unwrap_or_default()
    }

    pub(super) fn folder_caches(&self, image: Option<&Checkout>) -> io::Result<Vec<FolderCache>> {
        let account = image.map(|image| self.account(image)).transpose()?;
        let user = account.map(|account| account.user).unwrap_or_default();
        let access = Access { mode: 0o755, uid: user.uid, gid: user.gid };
        let is_folder = |name: &&String| {
            Tool::named(name).is_none() || self.cache_settings(name).path.is_some()
        };
        let named = self.step.spec.caches.iter().filter(is_folder);
        let named = named.map(|name| {
            self.folder_cache(name, &sandbox::layout::cache_folder(name), access, image)
        });
        let mounted = self.run_mounts().iter().filter_map(|mount| {
            let RunMount::Cache { target, id, access, is_read_only } = mount else { return None };
            let mut cache = FolderCache {
                is_read_only: *is_read_only,
                is_mount: true,
                ..self.folder_cache(id, target, *access, image)
            };
            let writer = self.materials.cache_writers.get(id).copied();
            if cache.kind == Kind::Build {
                cache.earlier_writer = writer;
                // One folder cannot hold what each `RUN` of each build left.
                cache.keep_off_the_host();
            } else {
                // That `RUN` has renewed it, and this one may need its lists of packages.
                cache.starts_afresh &= writer.is_none();
            }
            Some(cache)
        });
        Ok(named.chain(mounted).collect())
    }

    fn folder_cache(
        &self,
        name: &str,
        target: &str,
        access: Access,
        image: Option<&Checkout>,
    ) -> FolderCache {
        let (kind, access) = (Kind::of(name, target), self.as_possible(access));
        let mut shared = caches::snapshots_of(name);
        shared.set("project", self.project_name);
        shared.set("access", serde_json::json!([access, image.is_some() && self.has_one_id()]));
        let mut own = shared.clone();
        own.set("command", self.derivation.without(&OF_INPUTS).key());
        own.set(
            "config",
            mlb_store::FileId::of(self.materials.config.to_json().to_string().as_bytes()),
        );
        shared.set("architecture", std::env::consts::ARCH);
        match (&self.step.part, kind) {
            // The instructions that share a mount are often those that change the toolchain.
            (Some(part), _) => shared.set("toolchain", mlb_store::redact(&part.chain.base_name)),
            (None, Kind::SelfChecking) => {
                shared.set("toolchain", self.toolchain(image, guard::is_compiler))
            }
            (None, _) => {}
        }
        let (name, target, settings) = (name.into(), target.into(), self.cache_settings(name));
        let (is_read_only, is_mount, earlier_writer) = Default::default();
        FolderCache {
            name,
            target,
            kind,
            settings,
            access,
            is_read_only,
            is_mount,
            starts_afresh: self.is_rebuild,
            earlier_writer,
            shared,
            own,
        }
    }

    fn all_inputs(&self) -> Result<Inputs<'_>, Failure> {
        let base = self.materials.base.iter().map(|base| (&*self.step.view.place, base.clone()));
        let brought = self.brought()?.into_iter().map(|tree| (tree.place, tree.checkout));
        let (mut draft, mut checkouts) = (Draft::default(), Vec::new());
        for (place, Checkout { tree, path }) in base.chain(brought) {
            match draft.resolve(Path::new(place), mlb_store::Last::Follow)? {
                top if top.as_os_str().is_empty() => draft = Draft::of(&tree),
                real => draft.put(&real, Node::Folder(tree), &Meta::plain(0o755, EPOCH))?,
            }
            checkouts.push((Path::new(place), path));
        }
        Ok(Inputs { tree: draft.finish(), checkouts })
    }

    pub(super) fn lend<'c>(
        &self,
        caches: &'c [FolderCache],
        attempt_dir: &AttemptDir,
    ) -> Result<CacheMounts<'c>, Failure> {
        let mut lent = CacheMounts::default();
        if caches.is_empty() {
            return Ok(lent);
        }
        let inputs = &self.all_inputs()?;
        let mut in_order: Vec<_> = caches.iter().enumerate().collect();
        // So that no two steps wait for each other's folders.
        in_order.sort_by_key(|(_, cache)| (&cache.settings.path, &cache.name));
        for (number, cache) in in_order {
            let name = &format!("cache{number}");
            let (mounts, times) = match &cache.settings.path {
                Some(path) => {
                    let (folder, mounts) =
                        self.lend_host_folder(cache, path, inputs, (attempt_dir, name))?;
                    let times: Vec<_> = folder.ledger.iter().flat_map(Ledger::times).collect();
                    lent.host_folders.push(folder);
                    (mounts, times)
                }
                None => {
                    let (snapshot, ledger) = self.starting_point(cache, inputs)?;
                    let folder = attempt_dir.folder(name, 0o755)?;
                    ledger.iter().try_for_each(|ledger| {
                        fs::write(folder.join(LEDGER), ledger.0.to_bytes())
                    })?;
                    let mount = self.mount_of(cache, &snapshot, (attempt_dir, name))?;
                    lent.snapshots.push((cache, folder, snapshot));
                    (vec![mount], ledger.iter().flat_map(Ledger::times).collect())
                }
            };
            for (path, time) in times {
                lent.times
                    .entry(path)
                    .and_modify(|other| *other = time.max(*other))
                    .or_insert(time);
            }
            lent.mounts.extend(
                mounts.into_iter().map(|mount| Mount { is_read_only: cache.is_read_only, ..mount }),
            );
        }
        Ok(lent)
    }

    fn mount_of(
        &self,
        cache: &FolderCache,
        snapshot: &Checkout,
        (attempt_dir, name): (&AttemptDir, &str),
    ) -> io::Result<Mount> {
        let tree = snapshot.tree.child(FILES.as_ref()).and_then(Node::as_folder).cloned();
        let tree = tree.unwrap_or_else(|| Draft::default().finish());
        let wanted = self.step.runs_in_image().then(|| tree.clone());
        let files = Checkout { tree, path: snapshot.path.join(FILES) };
        Ok(Mount::new(
            &cache.target,
            Source::Tree(attempt_dir.layers(&format!("{name}/{FILES}"), &files, wanted)?),
        ))
    }

    fn find_snapshot(&self, derivation: &Derivation) -> Result<Option<Checkout>, Failure> {
        let has_files =
            |found: &Checkout| found.tree.child(FILES.as_ref()).and_then(Node::as_folder).is_some();
        Ok(self.snapshots.find(derivation)?.filter(has_files))
    }

    /// The snapshot that the step starts from, and for a build folder its ledger.
    fn starting_point(
        &self,
        cache: &FolderCache,
        inputs: &Inputs,
    ) -> Result<(Checkout, Option<Ledger>), Failure> {
        let of_earlier_run = |derivation: &Derivation| match cache.starts_afresh {
            true => Ok(None),
            false => self.find_snapshot(&cache.after_writer(derivation)),
        };
        if cache.kind != Kind::Build {
            let found = of_earlier_run(&cache.shared)?;
            return Ok((found.map_or_else(|| self.empty_snapshot(cache), Ok)?, None));
        }
        if let Some(own) = of_earlier_run(&cache.own)? {
            let (root, files, newest) = contents(&own);
            let folder = BuildFolder { root: &root, files: &files };
            if let Some(ledger) =
                self.if_tracked(read_ledger(&own.path), &folder, newest, inputs)?
            {
                return Ok((own, Some(ledger)));
            }
        }
        let mut left = if cache.is_mount && !self.runs_build_tool() {
            of_earlier_run(&cache.shared)?
        } else {
            None
        };
        if let (None, Some(writer)) = (&left, cache.earlier_writer) {
            left = self.find_snapshot(&caches::left_by(&cache.name, writer))?;
        }
        if let Some((snapshot, ledger)) =
            left.map(|left| self.as_in_docker(left, inputs)).transpose()?.flatten()
        {
            return Ok((snapshot, Some(ledger)));
        }
        Ok((self.empty_snapshot(cache)?, Some(Ledger::begin(&inputs.tree))))
    }

    /// A time for changed inputs that lies after `newest`, unless that is from a clock that runs ahead.
    fn time_after(&self, newest: i64) -> Result<Option<i64>, Failure> {
        // Times are whole seconds.
        if let lead @ 0..=2 = newest - now_seconds() {
            self.cancel.sleep(Duration::from_secs(1 + lead as u64))?;
        }
        Ok(Some(now_seconds()).filter(|now| *now > newest))
    }

    /// The ledger for this run, if the folder's tool is known to track all that has changed.
    pub(super) fn if_tracked(
        &self,
        ledger: Option<Ledger>,
        folder: &BuildFolder,
        newest: i64,
        inputs: &Inputs,
    ) -> Result<Option<Ledger>, Failure> {
        let Some((edits, ledger)) =
            ledger.and_then(|ledger| Some((ledger.edits(&inputs.tree)?, ledger)))
        else {
            return Ok(None);
        };
        if edits.is_empty() {
            return Ok(Some(ledger));
        }
        let now = if folder.tracks(&edits, inputs) { self.time_after(newest)? } else { None };
        Ok(now.and_then(|now| ledger.advance(&inputs.tree, now)))
    }

    /// Keeps a mount whatever has changed, and makes what has changed look newer than all in it.
    fn as_in_docker(
        &self,
        left: Checkout,
        inputs: &Inputs,
    ) -> Result<Option<(Checkout, Ledger)>, Failure> {
        let Some(ledger) = read_ledger(&left.path) else { return Ok(None) };
        let now = self.time_after(contents(&left).2)?;
        if let Some(ledger) = now.and_then(|now| ledger.advance(&inputs.tree, now)) {
            return Ok(Some((left, ledger)));
        }
        let mut import = Import::new(self.store, self.cancel)?;
        import.borrow(&left);
        let age = |meta: &mut Meta| {
            meta.mtime = if meta.mtime < FAR_FUTURE { LONG_AGO } else { FAR_FUTURE }
        };
        import.draft = Draft::of(&left.tree.with_meta(&age));
        let ledger = ledger.advance_lookalikes(&inputs.tree, now_seconds());
        Ok(Some((import.finish(&[])?, ledger.unwrap_or_else(|| Ledger::begin(&inputs.tree)))))
    }

    fn runs_build_tool(&self) -> bool {
        let Some(Action::Run(run)) = self.action else { return false };
        let texts = run.command.iter().chain(run.program.iter().map(|(_, text)| text));
        let mut words =
            texts.flat_map(|text| text.split(|c: char| c.is_whitespace() || ";&|()".contains(c)));
        words.any(|word| BUILD_TOOLS.contains(&word))
    }

    fn empty_snapshot(&self, cache: &FolderCache) -> Result<Checkout, Failure> {
        let (Access { mode, uid, gid }, mut import) =
            (cache.access, Import::new(self.store, self.cancel)?);
        import.folder(FILES.as_ref())?.meta = Meta { uid, gid, ..Meta::plain(mode, LONG_AGO) };
        Ok(import.finish(&[])?)
    }

    /// A cache that cannot be saved only costs time.
    pub(super) fn take_back(
        &self,
        lent: &CacheMounts,
        attempt_dir: &AttemptDir,
        secrets: &Secrets,
        has_succeeded: bool,
    ) {
        let written = lent.snapshots.iter().filter(|(cache, ..)| !cache.is_read_only);
        let saved = written.filter(|(cache, ..)| has_succeeded || cache.kind != Kind::Build).map(
            |(cache, folder, before)| {
                (&cache.name, self.save(cache, (folder, before), secrets, has_succeeded))
            },
        );
        let closed = lent
            .host_folders
            .iter()
            .map(|folder| (&folder.name, folder.close(has_succeeded).map_err(Failure::from)));
        for (name, failure) in
            saved.chain(closed).filter_map(|(name, outcome)| Some((name, outcome.err()?)))
        {
            (self.warn)(format!(
                "the cache {name} of `{}` is not saved: {}",
                self.name, failure.message
            ));
        }
        // The output must not show that a cache was there.
        for (path, time) in &lent.times {
            if let (Ok(inside), Some(base)) =
                (path.strip_prefix(&self.step.view.place), &self.materials.base)
                && let (written, Some(old)) =
                    (attempt_dir.path.join(OUTPUT).join(inside), base.tree.at(inside))
                && written.canonicalize().is_ok_and(|real| real == written)
                && written.metadata().is_ok_and(|found| {
                    found.modified().ok() == Some(UNIX_EPOCH + Duration::from_secs(*time as u64))
                })
            {
                let _ = mlb_store::set_mtime(&written, old.meta().mtime);
            }
        }
    }

    fn save(
        &self,
        cache: &FolderCache,
        (folder, before): (&Path, &Checkout),
        secrets: &Secrets,
        has_succeeded: bool,
    ) -> Result<(), Failure> {
        let metadata_table = self
            .step
            .runs_in_image()
            .then(|| MetadataTable::load(&sandbox::metadata_table_of(folder)))
            .transpose()?;
        let veto = |path: &Path| secrets.veto(&folder.join(path), path);
        let may_be_cut_short = |path: &Path, _| {
            path.iter()
                .nth(1)
                .is_some_and(|top| !cache.kind.survives_failure(&top.to_string_lossy()))
        };
        let mut snapshot = self.without_built_packages(self.store.capture(&Capture {
            folder,
            base: Some(&before.tree),
            is_overlay: self.confinement == Confinement::Namespaces,
            metadata: metadata_table.as_ref().map_or(Metadata::Plain, Metadata::Whole),
            times: mlb_store::Times::Real,
            exclude: (!has_succeeded).then_some(&may_be_cut_short),
            veto: (!secrets.is_empty()).then_some(&veto),
            similar: &[],
        })?)?;
        let (limits, name) = (&cache.settings.limits, &cache.name);
        let is_too_large = snapshot.tree.size() > limits.max_size.unwrap_or(DEFAULT_MAX_SIZE);
        if cache.is_mount && cache.kind == Kind::Build {
            // The next `RUN` needs it, whatever its size.
            let limits = CacheSettings { is_private: limits.is_private || is_too_large, ..*limits };
            self.snapshots.keep(
                &caches::left_by(name, self.key),
                &snapshot,
                self.confinement,
                &limits,
            )?;
        }
        let (root, files, _) = contents(&snapshot);
        let is_built_in = !cache.is_mount
            || self.runs_build_tool()
            || BuildFolder { root: &root, files: &files }.has_products();
        let mut lines = match cache.kind {
            Kind::Build if is_built_in => vec![cache.after_writer(&cache.own)],
            _ => vec![cache.after_writer(&cache.shared), cache.shared.clone()],
        };
        lines.dedup();
        // A tool may rely on all its files or none, so no part is dropped.
        if is_too_large {
            (self.warn)(format!(
                "the cache {name} has outgrown its limit, and starts empty again; raise `max_size` in [cache.{name:?}]"
            ));
            snapshot = self.empty_snapshot(cache)?;
        }
        lines
            .iter()
            .try_for_each(|line| self.snapshots.keep(line, &snapshot, self.confinement, limits))
    }

    fn without_built_packages(&self, snapshot: Checkout) -> Result<Checkout, Failure> {
        let built = built_packages(&snapshot.path.join(FILES));
        if built.is_empty() {
            return Ok(snapshot);
        }
        let mut import = Import::new(self.store, self.cancel)?;
        import.borrow(&snapshot);
        import.draft = Draft::of(&snapshot.tree);
        built.iter().try_for_each(|path| import.draft.remove(&Path::new(FILES).join(path)))?;
        Ok(import.finish(&[snapshot.tree.id()])?)
    }
}
