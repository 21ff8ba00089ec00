//! Gathers what one build uses of its host: what the watcher sees, and what the writers of its caches
//! had used. A step that hits in a cache never starts the compiler, and yet depends on it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fs_err as fs;
use mlb_fetchers::products::is_build_file;
use mlb_store::secret::Redactor;
use mlb_store::{Checkout, Derivation, FileId, HostUse};
use parking_lot::Mutex;

use super::build::{Build, has_sudo};
use super::tree_mode::TreeMode;
use crate::caches::entries::StepHost;
use crate::dockerfile::action::Action;
use crate::host::network::NetworkSettings;
use crate::host::tools::Tool;
use crate::host::usage::dependency::{Dependency, state_of_filesystem, state_of_users};
use crate::host::usage::{HostStates, HostView, Recording, Usage};
use crate::sandbox::watch::{Sighting, native};
use crate::sandbox::{Confinement, Request, Watch, layout};

/// Larger files are no build scripts.
const MAX_BUILD_FILE: u64 = 1 << 20;

pub(super) struct HostWatch<'a> {
    view: HostView<'a>,
    states: &'a HostStates<'a>,
    is_unconfined: bool,
    started: SystemTime,
    /// All attempts share one journal, as they share their caches.
    journal: PathBuf,
    /// Whether to pause the step's calls at all, and whether those that name any path.
    pauses_calls: bool,
    follows_paths: bool,
    /// What is known without watching.
    evident: Vec<Sighting>,
    /// The trees whose build files are searched if the step's programs are not seen to start.
    trees: Vec<Checkout>,
    tools: Vec<&'a Tool>,
    ignored: Vec<PathBuf>,
    mount_points: Mutex<Vec<PathBuf>>,
    inherited: Mutex<HostUse>,
}

impl<'a> HostWatch<'a> {
    pub(super) fn new(
        build: &'a Build,
        image: Option<&Checkout>,
        network: &NetworkSettings,
    ) -> io::Result<Self> {
        let (step, is_unconfined) = (build.step, build.confinement == Confinement::None);
        let mut text = build.command_text();
        let run = if let Some(Action::Run(run)) = build.action { Some(run) } else { None };
        let values = step.spec.env.values().chain(run.iter().flat_map(|run| run.env.values()));
        values.for_each(|value| text.extend([" ", value]));
        let mut evident = native::asked_in(text.as_bytes());

        // Without namespaces, a filter would take the privileges from `sudo`.
        let needs_privileges = is_unconfined
            && match image {
                Some(image) => !build.emulates_proc() && has_sudo(image),
                None => text.contains("sudo ") && !rustix::process::geteuid().is_root(),
            };
        let is_needed = step.spec.cache || !step.spec.caches.is_empty();
        let sees_host = image.is_none() || !step.host_paths.is_empty();
        // A `chroot` has only copies of the host's files.
        let can_follow = !(is_unconfined && image.is_some());
        evident.extend(
            (sees_host && !can_follow).then(|| Sighting::Missed("it runs in a chroot".into())),
        );

        let is_altered = |image: &Checkout| {
            matches!(build.tree_mode(), Ok(TreeMode::OpenCopy)) && image.tree.opened() != image.tree
        };
        let of_filesystem = (image.filter(|image| is_altered(image)))
            .map(|_| (Dependency::Filesystem.to_string(), state_of_filesystem(false).into()));
        let of_users = (build.lacks_ids())
            .then(|| (Dependency::Users.to_string(), state_of_users(false).into()));

        let own_paths = build.tools().flat_map(|tool| tool.own_paths().map(Path::to_owned));
        let journal = build.store.temporary_path()?;
        fs::File::create(&journal)?;
        let inputs = build.inputs.mounted.iter().map(|input| &input.checkout);
        Ok(Self {
            view: build.runner.view_of(step, &build.spec.keyed),
            states: &build.runner.states,
            is_unconfined,
            started: SystemTime::now(),
            journal,
            pauses_calls: !needs_privileges && (is_needed || !is_unconfined),
            follows_paths: is_needed && sees_host && can_follow,
            evident,
            trees: image
                .into_iter()
                .flat_map(|image| inputs.clone().chain([image]))
                .cloned()
                .collect(),
            tools: build.tools().collect(),
            ignored: own_paths.chain(network.host_files()).collect(),
            mount_points: Mutex::default(),
            inherited: HostUse::from_iter(of_filesystem.into_iter().chain(of_users)).into(),
        })
    }

    pub(super) fn view(&self) -> &HostView<'a> {
        &self.view
    }

    /// Asks the sandbox to watch a request. What an interactive command uses matters to no result.
    pub(super) fn attach(&self, request: &mut Request, is_interactive: bool) {
        let is_wanted = self.pauses_calls && !(is_interactive && self.is_unconfined);
        let follows_paths = self.follows_paths && !is_interactive;
        request.watch = is_wanted.then(|| Watch { journal: self.journal.clone(), follows_paths });
        *self.mount_points.lock() = request.own_mount_points();
    }

    /// Whether cached state can serve the step: all that its writers used must be as it was.
    pub(super) fn admits(&self, used: &HostUse) -> bool {
        self.view.holds_all(used)
    }

    pub(super) fn inherit(&self, used: HostUse) {
        self.inherited.lock().extend(used);
    }

    /// All that the step has used so far. If some of it has changed meanwhile, it fits no host.
    pub(super) fn usage(&self, redactor: &Redactor) -> io::Result<Usage> {
        let mut sightings = Vec::from_iter(Sighting::all_in(&fs::read(&self.journal)?));
        let is_missed = |sighting: &Sighting| matches!(sighting, Sighting::Missed(_));
        if sightings.is_empty() || sightings.iter().any(is_missed) {
            sightings.extend(self.trees.iter().flat_map(asked_by_build_files));
        }
        let recording = Recording {
            view: &self.view,
            states: self.states,
            is_unconfined: self.is_unconfined,
            started: self.started,
            ignored: &self.ignored,
            mount_points: &self.mount_points.lock().clone(),
            redactor,
        };
        let mut usage = recording.usage(sightings.into_iter().chain(self.evident.iter().cloned()));
        self.states.forget();
        let inherited = self.inherited.lock().clone();
        let present = self.view.present(&inherited);
        let stale = inherited.keys().find(|name| inherited[*name] != present[*name]);
        let of_tool =
            || Some(self.tools.iter().find_map(|it| it.changed_path())?.display().to_string());
        usage.changed = usage.changed.or(stale.cloned()).or_else(of_tool);
        usage.used.extend(inherited);
        if usage.changed.is_some() {
            let nonce = FileId::of(&mlb_store::random()?).to_string();
            usage.used = HostUse::from([(Derivation::UNKNOWN_HOST.into(), nonce)]);
        }
        Ok(usage)
    }

    pub(super) fn for_caches<'w>(&'w self, redactor: &'w Redactor) -> impl StepHost + 'w {
        ForCaches(self, redactor)
    }
}

impl Drop for HostWatch<'_> {
    fn drop(&mut self) {
        // If this fails, the file goes with the process's other temporary files.
        let _ = fs::remove_file(&self.journal);
    }
}

struct ForCaches<'a>(&'a HostWatch<'a>, &'a Redactor);

impl StepHost for ForCaches<'_> {
    fn used(&self) -> io::Result<HostUse> {
        Ok(self.0.usage(self.1)?.used)
    }

    fn admits(&self, used: &HostUse) -> bool {
        self.0.admits(used)
    }

    fn inherit(&self, used: HostUse) {
        self.0.inherit(used)
    }
}

/// The flags for this machine in a tree's build files. Those of installed packages do not count.
fn asked_by_build_files(checkout: &Checkout) -> Vec<Sighting> {
    let is_installed = |path: &Path| {
        let is_source = path.iter().any(|part| part == "src");
        (layout::is_system(&Path::new("/").join(path)) && !is_source)
            || path.iter().any(|part| part == "site-packages" || part == "share")
    };
    let is_script = |path: &Path| {
        path.file_name().is_some_and(is_build_file)
            || path.extension().is_some_and(|it| {
                ["sh", "mk", "cmake", "toml", "bazelrc"].iter().any(|end| it == *end)
            })
    };
    let files = checkout.tree.files().into_iter();
    files
        .filter(|(path, file)| {
            file.blob.size <= MAX_BUILD_FILE && is_script(path) && !is_installed(path)
        })
        .flat_map(|(path, _)| {
            native::asked_in(&checkout.locate(&path).and_then(fs::read).unwrap_or_default())
        })
        .collect()
}
