//! Folder caches. One is a tree in the store, with the folder under `files` and its ledger beside
//! that. A step gets it like a base, and what it leaves is the next snapshot, however it ended.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use fs_err as fs;
use mlb_store::{
    Capture, Checkout, Derivation, Draft, EPOCH, FAR_FUTURE, Import, Key, Meta, Metadata, Node,
    Tree, Wardrobe,
};

use super::floor::Floor;
use super::secrets::Secrets;
use super::{Failure, Job};
use crate::caches::ledger::Ledger;
use crate::caches::{Settings, Tool};
use crate::dockerfile::action::RunMount;
use crate::sandbox::{self, Access, Confinement, Mount, OUTPUT, Source};

const DEFAULT_MAX_SIZE: u64 = 10 << 30;
const FILES: &str = "files";
const LEDGER: &str = ".mlb-inputs";
/// Before the time of any input, and still one that zip takes.
const LONG_AGO: i64 = EPOCH - 3600;
/// The last parts of names whose tools do not go by times.
const BY_CONTENT: [&str; 9] =
    ["pip", "uv", "conda", "pkgs", "apt", "lists", "ccache", ".ccache", "bazel"];
/// The facts that a tool does not notice a change of.
const COMMAND: [&str; 4] = ["run", "env ", "workdir", "user"];

pub(super) struct FolderCache {
    name: String,
    target: String,
    access: Access,
    is_read_only: bool,
    settings: Settings,
    /// Its snapshots are filed under this.
    derivation: Derivation,
}

/// The folder caches of one attempt.
#[derive(Default)]
pub(super) struct Lent<'a> {
    pub(super) mounts: Vec<Mount>,
    /// The inputs that must look new.
    pub(super) times: BTreeMap<PathBuf, i64>,
    snapshots: Vec<(&'a FolderCache, PathBuf, Checkout)>,
    _turns: Vec<fs::File>,
}

impl Lent<'_> {
    /// The folders that the sandbox must leave, whatever becomes of the step.
    pub(super) fn kept(&self) -> Vec<PathBuf> {
        self.snapshots.iter().map(|(_, folder, _)| folder.clone()).collect()
    }
}

impl FolderCache {
    /// A snapshot then stands in for its `path`.
    pub(super) fn keep_off_the_host(&mut self) {
        self.settings.path = None;
    }

    pub(super) fn goes_by_times(&self) -> bool {
        !BY_CONTENT
            .contains(&self.name.trim_end_matches('/').rsplit('/').next().unwrap_or_default())
    }
}

/// What to do with a cache before a step sees it.
#[derive(PartialEq)]
enum Verdict {
    Keep,
    /// Make all of it look older than every input.
    Age,
    Empty,
}

fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64
}

impl Job<'_> {
    pub(super) fn cache_settings(&self, name: &str) -> Settings {
        self.cache_settings.get(name).cloned().unwrap_or_default()
    }

    pub(super) fn folder_caches(
        &self,
        image: Option<&Checkout>,
        toolchain: Key,
    ) -> io::Result<Vec<FolderCache>> {
        let user = image
            .map(|image| self.account(image))
            .transpose()?
            .map(|account| account.user)
            .unwrap_or_default();
        let own = Access { mode: 0o755, uid: user.uid, gid: user.gid };
        let named =
            self.step.spec.caches.iter().filter(|name| {
                Tool::named(name).is_none() || self.cache_settings(name).path.is_some()
            });
        let mounted = self.run_mounts().iter().filter_map(|mount| match mount {
            RunMount::Cache { target, id, access, is_read_only } => {
                Some((id, target.clone(), *access, *is_read_only))
            }
            _ => None,
        });
        let all = named
            .map(|name| (name, sandbox::layout::cache_folder(name), own, false))
            .chain(mounted);
        let cache = |(name, target, access, is_read_only): (&String, _, _, _)| {
            let (settings, derivation) = (self.cache_settings(name), Derivation::of_cache(name));
            let access = self.as_possible(access);
            let mut cache = FolderCache {
                name: name.clone(),
                target,
                access,
                is_read_only,
                settings,
                derivation,
            };
            // The instructions that share a download cache are those that change the toolchain.
            let base = self
                .step
                .part
                .as_ref()
                .filter(|_| !cache.goes_by_times())
                .map(|part| &part.chain.base_name);
            cache.derivation.set(
                "toolchain",
                base.map_or(toolchain.to_string(), |base| {
                    format!("{base} {}", std::env::consts::ARCH)
                }),
            );
            // A Dockerfile's instructions share a mount, whatever their commands.
            if cache.goes_by_times() && self.action.is_none() {
                cache.derivation.set("command", self.derivation.part(&COMMAND).key());
            }
            cache.derivation.set("project", self.project_name);
            cache
                .derivation
                .set("access", serde_json::json!([access, image.is_some() && self.has_one_id()]));
            cache
        };
        Ok(all.map(cache).collect())
    }

    /// All that the step may build from, at the paths where it sees it.
    fn all_inputs(&self, image: Option<&Checkout>) -> Result<Arc<Tree>, Failure> {
        let own_image = image.filter(|_| self.step.view.is_image());
        let mut draft = own_image.map_or_else(Draft::default, |image| Draft::of(&image.tree));
        let mut trees = Vec::new();
        if self.action.is_none() {
            trees.extend(
                self.materials
                    .base
                    .iter()
                    .filter(|_| own_image.is_none())
                    .map(|base| (&self.step.view.place, base.tree.clone())),
            );
            trees.extend(
                self.materials
                    .inputs
                    .iter()
                    .map(|input| (&input.place, input.checkout.tree.clone())),
            );
        }
        for mount in self.run_mounts() {
            if let RunMount::Bind { target, origin, source, .. } = mount
                && let Some((_, Node::Folder(tree))) =
                    self.origin(origin)?.0.tree.follow(Path::new(source))
            {
                trees.push((target, tree));
            }
        }
        for (place, tree) in trees {
            let place = draft.resolve(Path::new(place), mlb_store::Last::Follow)?;
            draft.put(&place, Node::Folder(tree), &Meta::plain(0o755, EPOCH))?;
        }
        Ok(draft.finish())
    }

    /// Brings the ledger in a file up to date. `newest` is the latest time in the cache.
    fn consult(
        &self,
        cache: &FolderCache,
        file: &Path,
        inputs: &Tree,
        newest: i64,
    ) -> Result<(Verdict, Ledger), Failure> {
        let before = Tree::from_bytes(&fs::read(file).unwrap_or_default()).map(Ledger);
        if !cache.goes_by_times() {
            let empty = Ledger(Draft::default().finish());
            return Ok(match before.and_then(|before| before.add_packages(inputs)) {
                Some(ledger) => (Verdict::Keep, ledger),
                None => (Verdict::Empty, empty.add_packages(inputs).unwrap_or(empty)),
            });
        }
        // Times are whole seconds, and a change must come after all that the cache has.
        if (0..=2).contains(&(newest - now())) {
            self.cancel.sleep(Duration::from_secs(1 + (newest - now()).max(0) as u64))?;
        }
        Ok(match before.and_then(|before| before.advance(inputs, now())) {
            Some((ledger, true)) if newest < now() => (Verdict::Keep, ledger),
            Some((ledger, _)) => (Verdict::Age, ledger),
            None => (Verdict::Empty, Ledger::begin(inputs)),
        })
    }

    pub(super) fn lend<'c>(
        &self,
        caches: &'c [FolderCache],
        image: Option<&Checkout>,
        floor: &Floor,
    ) -> Result<Lent<'c>, Failure> {
        let mut lent = Lent::default();
        if caches.is_empty() {
            return Ok(lent);
        }
        let inputs = &self.all_inputs(image)?;
        let mut in_order: Vec<_> = caches.iter().enumerate().collect();
        // So that no two steps wait for each other's folders.
        in_order.sort_by_key(|(_, cache)| &cache.settings.path);
        for (number, cache) in in_order {
            let (source, ledger) = match &cache.settings.path {
                Some(path) => self.lend_host_folder(cache, path, inputs, &mut lent)?,
                None => {
                    self.lend_snapshot(cache, &format!("cache{number}"), inputs, floor, &mut lent)?
                }
            };
            for (path, time) in ledger.iter().flat_map(Ledger::times) {
                lent.times
                    .entry(path)
                    .and_modify(|other| *other = time.max(*other))
                    .or_insert(time);
            }
            lent.mounts.push(Mount {
                target: cache.target.clone().into(),
                source,
                is_read_only: cache.is_read_only,
            });
        }
        Ok(lent)
    }

    fn lend_snapshot<'c>(
        &self,
        cache: &'c FolderCache,
        name: &str,
        inputs: &Tree,
        floor: &Floor,
        lent: &mut Lent<'c>,
    ) -> Result<(Source, Option<Ledger>), Failure> {
        let folder = floor.folder(name, 0o755)?;
        let found = self.snapshots.find(&cache.derivation)?;
        let old = found
            .filter(|found| found.tree.child(FILES.as_ref()).and_then(Node::as_folder).is_some());
        let times = old.iter().flat_map(|old| old.tree.files()).map(|(_, file)| file.meta.mtime);
        let newest = times.filter(|time| *time < FAR_FUTURE).max().unwrap_or(0);
        let file = old.as_ref().map(|old| old.path.join(LEDGER)).unwrap_or_default();
        let (verdict, ledger) = self.consult(cache, &file, inputs, newest)?;
        fs::write(folder.join(LEDGER), ledger.0.to_bytes())?;
        let snapshot = match (verdict, old) {
            (Verdict::Age, Some(old)) => {
                let mut import = Import::new(self.store, self.cancel)?;
                import.borrow(&old);
                let age = |meta: &mut Meta| {
                    meta.mtime = if meta.mtime < FAR_FUTURE { LONG_AGO } else { FAR_FUTURE }
                };
                import.draft = Draft::of(&old.tree.with_meta(&age));
                Some(import.finish(&[])?)
            }
            (verdict, old) => old.filter(|_| verdict == Verdict::Keep),
        };
        let snapshot = snapshot.map_or_else(|| self.empty_snapshot(cache), Ok)?;
        let tree = snapshot
            .tree
            .child(FILES.as_ref())
            .and_then(Node::as_folder)
            .cloned()
            .unwrap_or_else(|| Draft::default().finish());
        let wanted = self.step.runs_in_image().then(|| tree.clone());
        let layers = floor.layers(
            &format!("{name}/{FILES}"),
            &Checkout { tree, path: snapshot.path.join(FILES) },
            wanted,
        )?;
        lent.snapshots.push((cache, folder, snapshot));
        Ok((Source::Tree(layers), Some(ledger)))
    }

    fn empty_snapshot(&self, cache: &FolderCache) -> Result<Checkout, Failure> {
        let (Access { mode, uid, gid }, mut import) =
            (cache.access, Import::new(self.store, self.cancel)?);
        import.folder(FILES.as_ref())?.meta = Meta { uid, gid, ..Meta::plain(mode, LONG_AGO) };
        Ok(import.finish(&[])?)
    }

    fn lend_host_folder(
        &self,
        cache: &FolderCache,
        path: &Path,
        inputs: &Tree,
        lent: &mut Lent,
    ) -> Result<(Source, Option<Ledger>), Failure> {
        // These tell toolchains apart by themselves, and may share the folder with builds outside mlb.
        let is_shared = !cache.goes_by_times() && Tool::named(&cache.name) != Some(Tool::Bazel);
        let own = path.join(format!("mlb-{:.12}", cache.derivation.key()));
        let folder = if is_shared { path.to_owned() } else { own.join(FILES) };
        fs::create_dir_all(&folder)?;
        let source = Source::Shared(fs::canonicalize(&folder)?);
        if !cache.goes_by_times() {
            return Ok((source, None));
        }

        let turn = fs::File::open(&own)?;
        while matches!(turn.file().try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            self.cancel.sleep(Duration::from_millis(50))?;
        }
        lent._turns.push(turn);
        let (mut files, mut folders) = (Vec::new(), vec![folder.clone()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let (path, found) =
                    entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
                folders.extend(found.is_dir().then(|| path.clone()));
                files.extend(
                    Some((path, std::os::unix::fs::MetadataExt::mtime(&found)))
                        .filter(|(_, time)| *time <= mlb_store::far_ahead()),
                );
            }
        }
        let newest = files.iter().map(|(_, time)| *time).max().unwrap_or(0);
        let (verdict, ledger) = self.consult(cache, &own.join(LEDGER), inputs, newest)?;
        match verdict {
            Verdict::Keep => {}
            Verdict::Age => {
                files.iter().try_for_each(|(path, _)| mlb_store::set_mtime(path, LONG_AGO))?
            }
            Verdict::Empty => {
                mlb_store::remove_all(&folder).and_then(|()| fs::create_dir(&folder))?
            }
        }
        fs::write(own.join(LEDGER), ledger.0.to_bytes())?;
        Ok((source, Some(ledger)))
    }

    /// A cache that cannot be saved only costs time.
    pub(super) fn take_back(&self, lent: &Lent, floor: &Floor, secrets: &Secrets) {
        for (cache, folder, before) in
            lent.snapshots.iter().filter(|(cache, ..)| !cache.is_read_only)
        {
            if let Err(failure) = self.save(cache, folder, before, secrets) {
                (self.warn)(format!(
                    "the cache {} of `{}` is not saved: {}",
                    cache.name, self.name, failure.message
                ));
            }
        }
        // The output must not show that a cache was there.
        for (path, time) in &lent.times {
            if let (Ok(inside), Some(base)) =
                (path.strip_prefix(&self.step.view.place), &self.materials.base)
                && let (written, Some(old)) =
                    (floor.path.join(OUTPUT).join(inside), base.tree.at(inside))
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
        folder: &Path,
        before: &Checkout,
        secrets: &Secrets,
    ) -> Result<(), Failure> {
        let wardrobe = self
            .step
            .runs_in_image()
            .then(|| Wardrobe::load(&sandbox::wardrobe_of(folder)))
            .transpose()?;
        let veto = |path: &Path| secrets.veto(&folder.join(path), path);
        let mut snapshot = self.store.capture(&Capture {
            folder,
            base: Some(&before.tree),
            is_overlay: self.confinement == Confinement::Namespaces,
            metadata: wardrobe.as_ref().map_or(Metadata::Plain, Metadata::Whole),
            keeps_times: true,
            exclude: None,
            veto: (!secrets.is_empty()).then_some(&veto),
            similar: &[],
        })?;
        // A tool may rely on all its files or none, so no part is dropped.
        if snapshot.tree.size() > cache.settings.limits.max_size.unwrap_or(DEFAULT_MAX_SIZE) {
            let name = &cache.name;
            (self.warn)(format!(
                "the cache {name} has outgrown its limit, and starts empty again; raise `max_size` in [cache.{name:?}]"
            ));
            snapshot = self.empty_snapshot(cache)?;
        }
        self.snapshots.keep(&cache.derivation, &snapshot, self.confinement, &cache.settings.limits)
    }
}
