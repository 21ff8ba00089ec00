//! Building one derivation: run its script in the sandbox, and take `$out` into the store.

mod accounts;
mod attempt_dir;
mod copy;
mod failed_build;
mod folder_caches;
mod guest;
mod host_caches;
mod in_image;
mod log;
mod materials;
mod newer_inputs;
mod on_host;
mod saved_files;
mod secrets;
mod tool_caches;
pub(crate) mod trial;
mod write_order;

use std::collections::BTreeMap;
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use mlb_store::{
    CacheSettings, CacheUse, Cancel, Capture, Checkout, Derivation, FailedBuild, Import, Key,
    Metadata, MetadataTable, Remote, Store, Times, TreeId,
};

use self::attempt_dir::AttemptDir;
use self::folder_caches::{CacheMounts, FolderCache};
pub(crate) use self::guest::InteractiveCommand;
use self::log::Log;
pub(crate) use self::materials::ResolvedInputs;
pub(crate) use self::newer_inputs::is_header;
use self::secrets::Secrets;
use self::tool_caches::Endpoint;
use crate::caches;
use crate::caches::http::Server;
use crate::caches::kind::Kind;
use crate::dockerfile::action::{Action, RunMount};
use crate::error::Failure;
use crate::host::gpus::Gpus;
use crate::host::network::NetworkSettings;
use crate::host::system::System;
use crate::host::tools::Tool;
use crate::host::{Host, guard, machine};
use crate::plan::Step;
use crate::recipe::cache::AllSettings;
use crate::sandbox::ids::Ids;
use crate::sandbox::{
    Confinement, Ending, Launcher, Mount, OUTPUT, PreforkedHelper, Request, UserStreams, layout,
    metadata_table_of,
};

const ONE_ID: &str = "here a step has only one user id, so it can neither give a file to another user nor use sudo. Install \
    newuidmap (the package uidmap) and run `sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER`";

/// What a step may use.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Share {
    pub(crate) cpus: u32,
    /// In bytes.
    pub(crate) memory: u64,
    /// A bit for each of the machine's.
    pub(crate) gpus: u64,
}

/// What a step gets from its caller, outside its key.
struct UnkeyedInputs {
    secrets: Secrets,
    network: NetworkSettings,
    folder_caches: Vec<FolderCache>,
    endpoint: Endpoint,
    listener: Option<TcpListener>,
    cache_env: BTreeMap<String, String>,
    cache_mounts: Vec<Mount>,
}

/// Where folder caches are between steps.
pub(crate) trait Snapshots {
    fn find(&self, cache: &Derivation) -> Result<Option<Checkout>, Failure>;
    fn keep(
        &self,
        cache: &Derivation,
        snapshot: &Checkout,
        confinement: Confinement,
        settings: &CacheSettings,
    ) -> Result<(), Failure>;
}

/// By the name of each compile cache.
pub(crate) type CacheUses = Vec<(&'static str, CacheUse)>;

pub(crate) struct Job<'a> {
    pub(crate) name: &'a str,
    pub(crate) step: &'a Step,
    pub(crate) key: Key,
    pub(crate) derivation: &'a Derivation,
    pub(crate) action: Option<&'a Action>,
    pub(crate) materials: &'a ResolvedInputs,
    pub(crate) tools: &'a [&'a Tool],
    /// Trees that probably share files with the output.
    pub(crate) similar: Vec<TreeId>,
    pub(crate) share: Share,
    pub(crate) gpus: &'a Gpus,
    pub(crate) confinement: Confinement,
    pub(crate) ids: &'a Ids,
    pub(crate) pool: &'a dyn Fn() -> Result<PathBuf, Failure>,
    pub(crate) cache_settings: &'a AllSettings,
    pub(crate) snapshots: &'a dyn Snapshots,
    /// It gets no folder cache from an earlier run.
    pub(crate) is_rebuild: bool,
    pub(crate) report_caches: &'a dyn Fn(CacheUses),
    /// Gets all that goes to the log.
    pub(crate) show: &'a dyn Fn(&[u8]),
    /// It waits for its turn at a place.
    pub(crate) on_wait: &'a dyn Fn(),
    /// What is known ahead of the record of a failure. Without it, nothing is kept.
    pub(crate) failed_build: Option<FailedBuild>,
    pub(crate) remotes: &'a [Remote],
    pub(crate) project_name: &'a str,
    pub(crate) project: &'a Path,
    pub(crate) system: &'a dyn Fn() -> &'a System,
    pub(crate) host: &'a Host,
    pub(crate) preforked_helper: &'a PreforkedHelper,
    pub(crate) store: &'a Store,
    pub(crate) cancel: &'a Cancel,
    pub(crate) warn: &'a (dyn Fn(String) + Sync),
}

impl Job<'_> {
    pub(crate) fn build(&self) -> Result<Checkout, Failure> {
        match self.action {
            Some(Action::Copy(copy)) => self.copy(&self.base_or_scratch()?, copy),
            Some(Action::MakeFolder { path, user }) => {
                self.make_folder(&self.base_or_scratch()?, path, user)
            }
            _ if !self.step.runs_a_command() => self.base_or_scratch(),
            _ => self.run(self.image()?.as_ref()),
        }
    }

    fn base_or_scratch(&self) -> Result<Checkout, Failure> {
        let scratch = || Import::new(self.store, self.cancel)?.finish(&[]);
        Ok(self.materials.base.clone().map_or_else(scratch, Ok)?)
    }

    /// That its command runs in.
    fn image(&self) -> Result<Option<Checkout>, Failure> {
        if self.step.view.is_image() {
            self.base_or_scratch().map(Some)
        } else {
            Ok(self.materials.root.clone())
        }
    }

    fn has_one_id(&self) -> bool {
        *self.ids == Ids::One
    }

    fn run_mounts(&self) -> &[RunMount] {
        match self.action {
            Some(Action::Run(run)) => &run.mounts,
            _ => &[],
        }
    }

    fn unkeyed_inputs(&self, image: Option<&Checkout>) -> std::io::Result<UnkeyedInputs> {
        let spec = &self.step.spec;
        let network = match (spec.network, image) {
            (false, _) => NetworkSettings::default(),
            (true, Some(image)) => self.network_in(image)?,
            (true, None) => NetworkSettings::on_host(self.host, &self.own_folders().home),
        };
        let is_served = |name: &String| caches::Tool::named(name).is_some();
        let (endpoint, listener) =
            if spec.caches.iter().any(is_served) { self.endpoint()? } else { Default::default() };
        let mut redactor = self.step.redactor(self.action);
        network.add_secrets_to(&mut redactor);
        redactor.mask(endpoint.prefix.as_bytes());
        for passed in &spec.pass_env {
            let value = passed.value_on(self.host).unwrap_or_default();
            redactor.add_variable(&passed.name, &value);
        }
        let (host, project) = (self.host, self.project);
        let secrets = match self.action {
            Some(_) => {
                Secrets::for_mounts(self.run_mounts(), &spec.secrets, redactor, host, project)?
            }
            None => Secrets::gather(&spec.secrets, redactor, host, project)?,
        };
        let (mut cache_env, cache_mounts) =
            self.point_tools(&endpoint, image, !secrets.is_empty())?;
        let folder_caches = self.folder_caches(image)?;
        if folder_caches.iter().any(|cache| cache.kind == Kind::Build) {
            // A script may go on after a rule has failed, whose half-written target would look up to date.
            cache_env.insert("GNUMAKEFLAGS".into(), "--eval=.DELETE_ON_ERROR:".into());
        }
        Ok(UnkeyedInputs {
            secrets,
            network,
            folder_caches,
            endpoint,
            listener,
            cache_env,
            cache_mounts,
        })
    }

    /// In `image`, or else on the host's root.
    fn run(&self, image: Option<&Checkout>) -> Result<Checkout, Failure> {
        let given = self.unkeyed_inputs(image)?;
        let redactor = &given.secrets.redactor;
        let file = self.store.create_log(self.key)?;
        let log_path = file.path().to_owned();
        let mut log = redactor.writer(Log::new(file, self.show));
        if let Some(failed_build) = &self.failed_build {
            self.store.drop_failed_build(&failed_build.label)?;
        }
        let built = self.with_caches(image, &given, None, |launcher| {
            self.attempts(image, &given, launcher, &mut log)
        });
        let Log { native_flag, failed_to_chown, .. } = log.finish()?;
        if let (Some(flag), false) = (native_flag, self.step.is_keyed_by_cpu) {
            (self.warn)(machine::native_warning(self.name, flag));
        }
        if let Ok(output) = &built {
            let users = |image: &Checkout| image.tree.at(Path::new("etc/passwd"));
            if self.has_one_id()
                && self.step.view.is_image()
                && image.is_some_and(|image| users(image) != users(output))
            {
                (self.warn)(format!(
                    "`{}` changes the image's users, whose files stay root's: {ONE_ID}",
                    self.name
                ));
            }
            self.store.keep_log(self.key, &log_path)?;
        }
        built.or_else(|failure| {
            let tail = log::tail(&log_path)?;
            let hint = self.hint(&tail, failed_to_chown).map(|hint| format!("; {hint}"));
            let message = redactor.text(&failure.message) + &hint.unwrap_or_default();
            Err(Failure { message, tail, log: Some(log_path), ..failure })
        })
    }

    /// What the end of a failed step's log suggests.
    fn hint(&self, tail: &str, failed_to_chown: bool) -> Option<String> {
        const OF_OTHER_IDS: [&str; 5] =
            ["sudo:", "chown", "setgroups", "setuid", "Invalid argument"];
        // apt warns of its own log's owner, whatever it fails of.
        let lacks_ids = |line: &str| {
            !line.starts_with("W: ") && OF_OTHER_IDS.iter().any(|word| line.contains(word))
        };
        if !self.step.runs_in_image() {
            let program = guard::not_found_in(tail)?;
            Some(format!(
                "a step sees the host's {program} only if it declares it: tools = [\"{program}\"]"
            ))
        } else if self.has_one_id() && (failed_to_chown || tail.lines().any(lacks_ids)) {
            Some(ONE_ID.into())
        } else {
            let may_lack_proc = ["/proc", "/dev/fd", "/dev/std", "shared libraries"]
                .iter()
                .any(|word| tail.contains(word));
            (self.confinement == Confinement::None && may_lack_proc).then(|| {
                format!(
                    "without namespaces an image has no /proc; {}",
                    layout::HOW_TO_ALLOW_NAMESPACES
                )
            })
        }
    }

    /// With its compile caches being served. A guest only reads them.
    fn with_caches<T>(
        &self,
        image: Option<&Checkout>,
        given: &UnkeyedInputs,
        user_streams: Option<&UserStreams>,
        work: impl FnOnce(&Launcher) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let veto = |file: &Path| given.secrets.veto(file, Path::new(""));
        let mut server =
            Server::new(given.endpoint.prefix.clone(), self.entry_caches(image)?, &veto, self.warn);
        server.is_read_only = user_streams.is_some();
        let listener = given.listener.as_ref().map(TcpListener::try_clone).transpose()?;
        let (built, used) = server.during(|serve| {
            listener.into_iter().for_each(serve);
            work(&Launcher {
                executable: &self.host.executable,
                env: &self.host.env,
                cancel: self.cancel,
                serve,
                on_wait: self.on_wait,
                warn: self.warn,
                user_streams,
                preforked_helper: user_streams.is_none().then_some(self.preforked_helper),
            })
        });
        for (tool, _) in used.iter().filter(|(_, used)| {
            built.is_ok()
                && user_streams.is_none()
                && self.action.is_none()
                && used.hits + used.misses + used.written == 0
        }) {
            (self.warn)(format!(
                "`{}` asked its {} cache for nothing; check that its script uses that tool",
                self.name,
                tool.name()
            ));
        }
        (self.report_caches)(used.into_iter().map(|(tool, used)| (tool.name(), used)).collect());
        built
    }

    fn request(
        &self,
        image: Option<&Checkout>,
        attempt_dir: &AttemptDir,
        given: &UnkeyedInputs,
        lent: &CacheMounts,
    ) -> Result<Request, Failure> {
        let caches = [&*lent.mounts, &given.cache_mounts].concat();
        let mut request = match image {
            Some(image) => self.request_in_image(image, attempt_dir, given, &caches)?,
            None => self.request_on_host(attempt_dir, given, &caches)?,
        };
        if self.confinement == Confinement::Namespaces {
            // A remote's folder may be a dead mount, so it is looked at only where that matters.
            let folders = self
                .remotes
                .iter()
                .filter(|_| request.shares_a_folder())
                .filter_map(|remote| remote.folder()?.canonicalize().ok());
            request.cover(
                &self.host.secret_files,
                &Vec::from_iter(folders.chain([self.store.root().into()])),
            )?;
        }
        let mut times = self.newer_inputs()?;
        times.extend(lent.times.clone());
        Ok(Request {
            kept: lent.kept(),
            times,
            served_port: given.endpoint.port_inside,
            keeps_failed_build: self.failed_build.is_some(),
            ..request
        })
    }

    fn attempts(
        &self,
        image: Option<&Checkout>,
        given: &UnkeyedInputs,
        launcher: &Launcher,
        log: &mut dyn Write,
    ) -> Result<Checkout, Failure> {
        let spec = &self.step.spec;
        let mut retries = 0;
        loop {
            let scratch = self.store.scratch()?;
            let attempt_dir = AttemptDir { path: scratch.path(), confinement: self.confinement };
            let lent = self.lend(&given.folder_caches, &attempt_dir)?;
            let request = self.request(image, &attempt_dir, given, &lent)?;
            let ending = launcher.run(&request, spec.timeout, log)?;
            if ending != Ending::NeverStarted {
                self.take_back(&lent, &attempt_dir, &given.secrets, ending == Ending::Exited(0));
            }
            let message = match ending {
                Ending::Exited(0) => {
                    let output = self.capture(scratch.path(), image, &given.secrets);
                    self.store.discard(scratch);
                    return output;
                }
                Ending::Exited(137) => {
                    "its script was killed (exit status 137), perhaps for lack of memory".into()
                }
                Ending::Exited(status) => format!("its script ended with exit status {status}"),
                Ending::TimedOut(after) => {
                    format!("it timed out after {after:?}; raise its `timeout`")
                }
                Ending::Cancelled | Ending::NeverStarted => {
                    return Err(mlb_store::Error::Cancelled.into());
                }
            };
            if retries == spec.retries {
                let has_failed_build = self.keep_failed_build(scratch, &request, &given.secrets);
                return Err(Failure { has_failed_build, ..Failure::new(message) });
            }
            retries += 1;
            writeln!(log, "mlb: {message}; retry {retries} of {}", spec.retries)?;
            (self.warn)(format!("`{}`: {message}; retry {retries} of {}", self.name, spec.retries));
        }
    }

    /// What comes before all variables that are in the key.
    fn unkeyed_env(&self, given: &UnkeyedInputs) -> BTreeMap<String, String> {
        let passed = self.step.spec.pass_env.iter();
        let mut env = given.network.env.clone();
        if self.confinement == Confinement::None && self.share.gpus == 0 {
            env.extend(Gpus::hiding());
        }
        env.extend(
            passed.filter_map(|passed| Some((passed.name.clone(), passed.value_on(self.host)?))),
        );
        env.extend(given.secrets.env.clone());
        env.extend(given.cache_env.clone());
        env.insert("MLB_CPUS".into(), self.share.cpus.to_string());
        env.insert("MLB_MEMORY".into(), self.share.memory.to_string());
        env
    }

    /// A script's `env`, `out` and `PATH`, which has `tools` (empty, or ending in a colon) before the `system`'s.
    fn add_own_env(&self, env: &mut BTreeMap<String, String>, system: &str, tools: &str) {
        let (spec, view) = (&self.step.spec, &self.step.view);
        env.extend(spec.env.clone());
        let bins = self.bin_folders();
        let rest = spec.env.get("PATH").map_or(system, String::as_str);
        env.insert("PATH".into(), format!("{bins}{tools}{rest}"));
        env.insert("out".into(), view.place.clone());
    }

    /// Of `$out`, then of each input; each with a colon after it.
    fn bin_folders(&self) -> String {
        let view = &self.step.view;
        let inputs =
            self.materials.inputs.iter().filter(|input| !input.is_image).map(|input| &input.place);
        let places = (!view.is_image()).then_some(&view.place).into_iter().chain(inputs);
        places.map(|place| format!("{place}/bin:")).collect()
    }

    fn gpu_mounts(&self, folder: &Path, env: &mut BTreeMap<String, String>) -> Vec<Mount> {
        self.gpus.mounts(self.share.gpus, &folder.join("gpu"), self.confinement, env)
    }

    fn capture(
        &self,
        scratch: &Path,
        image: Option<&Checkout>,
        secrets: &Secrets,
    ) -> Result<Checkout, Failure> {
        let (folder, image) = (&scratch.join(OUTPUT), image.filter(|_| self.step.view.is_image()));
        let metadata_table =
            image.map(|_| MetadataTable::load(&metadata_table_of(folder))).transpose()?;
        let metadata = match (metadata_table.as_ref().zip(image), self.ids) {
            (None, _) => Metadata::Plain,
            (Some((metadata_table, image)), Ids::One) => {
                let user = self.account(image)?.user;
                Metadata::OneOwner(metadata_table, user.uid, user.gid)
            }
            (Some((metadata_table, _)), _) => Metadata::Whole(metadata_table),
        };
        let globs = &self.step.spec.exclude;
        let exclude = |path: &Path, is_folder| globs.matches(path, is_folder);
        let veto = |path: &Path| secrets.veto(&folder.join(path), path);
        let base = image.or(self.materials.base.as_ref());
        let delays = write_order::delays(folder, base, self.action.is_some())?;
        Ok(self.store.capture(&Capture {
            folder,
            base: base.map(|base| &base.tree),
            is_overlay: self.confinement == Confinement::Namespaces,
            metadata,
            times: Times::Fixed(&delays),
            exclude: (!globs.is_empty()).then_some(&exclude),
            veto: (!secrets.is_empty()).then_some(&veto),
            similar: &self.similar,
        })?)
    }
}
