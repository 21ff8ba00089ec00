//! Running a step's script or a `RUN` in a sandbox, and taking what it wrote into the store.

mod failed_build;
mod in_image;
mod interactive;
mod on_host;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use mlb_store::{Capture, Checkout, Derivation, HostUse, LentCopy, Metadata, Owners, Times};

pub(crate) use self::interactive::InteractiveCommand;
use super::attempt_dir::AttemptDir;
use super::build::Build;
use super::compile_caches::CompileCaches;
use super::folder_caches::{CacheMounts, FolderCaches, Outcome};
use super::host_watch::HostWatch;
use super::layers::Shown;
use super::log::{self, Log};
use super::secrets::Secrets;
use super::ssh_agent::Forwarder;
use super::tree_mode::TreeMode;
use super::write_order;
use crate::error::Failure;
use crate::host::gpus::Gpus;
use crate::host::names;
use crate::host::network::NetworkSettings;
use crate::host::usage::Usage;
use crate::report::Event;
use crate::sandbox::{
    Confinement, Ending, Launcher, Mount, OUTPUT, Request, Source, UserStreams, layout,
};

const ONE_ID: &str = "here a step has only one user id, so it can neither give a file to another user nor use sudo. Install \
    newuidmap (the package uidmap) and run `sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER`, \
    and keep the store on a local disk";

const NO_NETWORK: &str = "it has tried to use the network, and steps have none. If it needs that, declare the download as a source \
    (`pypi`, `conda`, `huggingface`, `git` or `url`), which is then pinned, or set `network = true`";
const RUN_WITHOUT_NETWORK: &str =
    "it has tried to use the network, which `--network=none` or `network = false` takes from it";

/// A step's command, with all that it gets from its caller outside its key.
pub(crate) struct Command<'a> {
    build: &'a Build<'a>,
    /// Without an image, the command runs on the host's root.
    image: Option<Checkout>,
    /// Without namespaces: the private copy of that image in which the command runs.
    working_copy: Option<LentCopy<'a>>,
    secrets: Secrets,
    network: NetworkSettings,
    watch: Rc<HostWatch<'a>>,
    folder_caches: FolderCaches<'a>,
    compile_caches: CompileCaches<'a>,
    /// The variables and files that point tools at the caches.
    cache_env: BTreeMap<String, String>,
    cache_files: Vec<Mount>,
    ssh_agents: RefCell<Vec<Forwarder>>,
}

impl<'a> Command<'a> {
    pub(crate) fn new(build: &'a Build) -> Result<Self, Failure> {
        let Build { step, host, spec, .. } = build;
        let own_image = step.view.is_image().then(|| build.base_or_scratch()).transpose()?;
        let image = own_image.or(build.inputs.root.clone());
        let network = match (step.spec.network, &image) {
            (false, _) => NetworkSettings::default(),
            (true, Some(image)) => in_image::network(build, image)?,
            (true, None) => NetworkSettings::on_host(host, &build.own_folders().home),
        };
        let compile_caches = CompileCaches::new(build)?;
        let mut redactor = step.redactor(build.action);
        network.add_secrets_to(&mut redactor);
        redactor.mask(compile_caches.prefix.as_bytes());
        for passed in &step.spec.pass_env {
            redactor.add_variable(&passed.name, &passed.value_on(host).unwrap_or_default());
        }
        let (declared, project) = (&step.spec.secrets, &spec.project);
        let secrets = match build.action {
            Some(_) => Secrets::for_mounts(build.run_mounts(), declared, redactor, host, project)?,
            None => Secrets::gather(declared, redactor, host, project)?,
        };
        let (mut cache_env, cache_files) =
            compile_caches.settings_for_tools(image.as_ref(), !secrets.is_empty())?;
        let watch = Rc::new(HostWatch::new(build, image.as_ref(), &network)?);
        let folder_caches = FolderCaches::new(build, image.as_ref(), watch.clone())?;
        if folder_caches.has_build_folder() {
            // A script may go on after a rule has failed, whose half-written target would look up to date.
            cache_env.insert("GNUMAKEFLAGS".into(), "--eval=.DELETE_ON_ERROR:".into());
        }
        let copied = image.as_ref().filter(|_| build.confinement == Confinement::None);
        let working_copy = copied.map(|image| build.store.lend_copy(&image.tree)).transpose()?;
        Ok(Self {
            build,
            image,
            working_copy,
            secrets,
            network,
            watch,
            folder_caches,
            compile_caches,
            cache_env,
            cache_files,
            ssh_agents: RefCell::default(),
        })
    }

    /// Gives the output, and the facts of its result.
    pub(super) fn run(&self) -> Result<(Checkout, Derivation), Failure> {
        let (title, reporter) = (&self.build.spec.subject.title, self.build.runner.reporter);
        let show = |bytes: &[u8]| reporter.send(Event::Printed { title, bytes });
        let redactor = &self.secrets.redactor;
        let file = self.build.store.start_log(self.build.spec.keyed.key)?;
        let log_path = file.path().to_owned();
        let mut log = redactor.writer(Log::new(file, &show));
        if let Some(failed_build) = &self.build.spec.failed_build {
            self.build.store.drop_failed_build(&failed_build.label)?;
        }
        let built = self.with_launcher(None, |launcher| self.attempts(launcher, &mut log));
        let Log { failed_to_chown, .. } = log.finish()?;
        if let Ok((output, facts)) = &built {
            let users = |image: &Checkout| image.tree.at(Path::new("etc/passwd"));
            if self.build.lacks_ids()
                && self.build.step.view.is_image()
                && self.image.as_ref().is_some_and(|image| users(image) != users(output))
            {
                self.build.warn(format!(
                    "`{}` changes the image's users, whose files stay root's: {ONE_ID}",
                    self.build.spec.name
                ));
            }
            self.build.store.keep_log(facts.key(), &log_path)?;
        }
        built.or_else(|failure| {
            let tail = log::tail(&log_path)?;
            let hints =
                self.hint(&tail, failed_to_chown).into_iter().chain(self.network_hint(&tail));
            let hints = String::from_iter(hints.map(|hint| format!("; {hint}")));
            let message = redactor.text(&failure.message) + &hints;
            Err(Failure { message, tail, log: Some(log_path), ..failure })
        })
    }

    /// Runs a script of mlb's own, which gives no output and is not watched. It reads and writes the
    /// folder `exchange`, which it finds at [`layout::EXCHANGE`].
    pub(super) fn run_aside(mut self, exchange: &Path) -> Result<(), Failure> {
        self.cache_files.push(Mount::new(layout::EXCHANGE, Source::Writable(exchange.into())));
        let (scratch, mut printed) =
            (self.build.store.scratch()?, self.build.store.start_temporary_log()?);
        let attempt_dir = self.build.attempt_dir(scratch.path())?;
        let request = self.request(&attempt_dir, &CacheMounts::default())?;
        let ending = self
            .with_launcher(None, |launcher| self.launch(launcher, &request, None, &mut printed))?;
        self.build.store.discard(scratch);
        match ending {
            Ending::Exited(0) => Ok(()),
            Ending::Cancelled | Ending::NeverStarted => Err(Failure::cancelled()),
            _ => Err(Failure { tail: log::tail(printed.path())?, ..Failure::new("it failed") }),
        }
    }

    fn network_hint(&self, tail: &str) -> Option<String> {
        let hint = if self.build.action.is_some() { RUN_WITHOUT_NETWORK } else { NO_NETWORK };
        tail.contains(crate::sandbox::NO_NETWORK_NOTE.trim_end()).then(|| hint.into())
    }

    /// What the end of a failed step's log suggests.
    fn hint(&self, tail: &str, failed_to_chown: bool) -> Option<String> {
        const OF_OTHER_IDS: [&str; 5] =
            ["sudo:", "chown", "setgroups", "setuid", "Invalid argument"];
        // apt warns about the owner of its own log, whatever the real error is.
        let lacks_ids = |line: &str| {
            !line.starts_with("W: ") && OF_OTHER_IDS.iter().any(|word| line.contains(word))
        };
        if !self.build.step.runs_in_image() {
            let program = names::not_found_in(tail)?;
            Some(format!(
                "a step sees the host's {program} only if it declares it: tools = [\"{program}\"]"
            ))
        } else if self.build.lacks_ids() && (failed_to_chown || tail.lines().any(lacks_ids)) {
            Some(ONE_ID.into())
        } else {
            let may_lack_proc = ["/proc", "/dev/fd", "/dev/std", "shared libraries"]
                .iter()
                .any(|word| tail.contains(word));
            let has_proc =
                self.build.confinement == Confinement::Namespaces || self.build.emulates_proc();
            (may_lack_proc && !has_proc).then(|| {
                format!(
                    "without namespaces, an image has /proc only with the seccomp notifications of Linux 5.9; {}",
                    layout::HOW_TO_ALLOW_NAMESPACES
                )
            })
        }
    }

    /// Runs a request, and fails if a lazy tree could not be read, however the command has ended.
    fn launch(
        &self,
        launcher: &Launcher,
        request: &Request,
        timeout: Option<Duration>,
        output: &mut dyn Write,
    ) -> Result<Ending, Failure> {
        let ending = launcher.run(request, timeout, output);
        let Build { runner, spec, cancel, lazy_mounts, .. } = self.build;
        lazy_mounts.finish(
            (runner.tiers, &spec.subject.label),
            cancel,
            matches!(ending, Ok(Ending::Exited(0))),
        )?;
        Ok(ending?)
    }

    /// Gives `work` a launcher, and serves the compile caches meanwhile. A command with `user_streams`
    /// is interactive, and may only read them.
    fn with_launcher<T>(
        &self,
        user_streams: Option<&UserStreams>,
        work: impl FnOnce(&Launcher) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let Build { runner, host, cancel, spec, .. } = self.build;
        let reason = "another step, `mlb run` or `mlb shell` has one of its places";
        let on_wait =
            &|| runner.reporter.send(Event::Waiting { title: &spec.subject.title, reason });
        let seen = (self.image.as_ref(), &self.secrets, &*self.watch);
        // The user's own command is told of a failed read, and may have work to save.
        let stop = &cancel.child();
        let serve_tree = &|number, device| {
            let stop = user_streams.is_none().then_some(stop);
            self.build.lazy_mounts.serve(number, device, cancel, stop)
        };
        self.compile_caches.serve(seen, user_streams.is_some(), |serve| {
            work(&Launcher {
                serve,
                serve_tree,
                on_wait,
                warn: &|warning| runner.reporter.warn(warning),
                user_streams,
                preforked_helper: user_streams.is_none().then_some(&runner.sandboxes.helper),
                ..Launcher::new(&host.executable, &host.env, stop)
            })
        })
    }

    fn request(&self, attempt_dir: &AttemptDir, mounted: &CacheMounts) -> Result<Request, Failure> {
        self.build.inputs.check_moved()?;
        let caches = [&*mounted.mounts, &self.cache_files].concat();
        let mut request = match &self.image {
            Some(image) => self.request_in_image(image, attempt_dir, &caches)?,
            None => self.request_on_host(attempt_dir, &caches)?,
        };
        if self.build.confinement == Confinement::Namespaces {
            // A remote's folder may be a dead mount, so it is looked at only where that matters.
            let folders = self
                .build
                .runner
                .tiers
                .remotes
                .iter()
                .filter(|_| request.shares_a_folder())
                .filter_map(|remote| remote.folder()?.canonicalize().ok());
            request.cover(
                &self.build.host.secret_files,
                &Vec::from_iter(folders.chain([self.build.store.root().into()])),
            )?;
        }
        let mut times = self.build.newer_inputs()?;
        times.extend(mounted.times.clone());
        Ok(Request {
            kept: mounted.kept(),
            times,
            served_port: self.compile_caches.port_inside,
            keeps_failed_build: self.build.spec.failed_build.is_some(),
            ..request
        })
    }

    fn attempts(
        &self,
        launcher: &Launcher,
        log: &mut dyn Write,
    ) -> Result<(Checkout, Derivation), Failure> {
        let spec = &self.build.step.spec;
        let mut retries = 0;
        loop {
            let scratch = self.build.store.scratch()?;
            let attempt_dir = self.build.attempt_dir(scratch.path())?;
            let mounted = self.folder_caches.mount(&attempt_dir)?;
            let mut request = self.request(&attempt_dir, &mounted)?;
            self.watch.attach(&mut request, false);
            tracing::debug!(attempt = retries + 1, "starting the command");
            let ending = self.launch(launcher, &request, spec.timeout, log)?;
            self.build.runner.states.forget();
            let has_succeeded = ending == Ending::Exited(0);
            let is_needed = (has_succeeded && spec.cache) || self.folder_caches.depend_on_host();
            let used = if is_needed { self.host_use(has_succeeded)? } else { HostUse::new() };
            let declared = self.build.spec.keyed.derivation.clone();
            let facts = if spec.cache { declared.with_use(&used) } else { declared };
            if ending != Ending::NeverStarted {
                let outcome = Outcome { has_succeeded, used: &used, key: facts.key() };
                self.folder_caches.save_all(&mounted, &attempt_dir, &self.secrets, &outcome);
            }
            let message = match ending {
                Ending::Exited(0) => {
                    let output = self.capture(&attempt_dir);
                    self.build.store.discard(scratch);
                    return Ok((output?, facts));
                }
                Ending::Exited(137) => {
                    "its script was killed (exit status 137), perhaps for lack of memory".into()
                }
                Ending::Exited(status) => format!("its script ended with exit status {status}"),
                Ending::TimedOut(after) => {
                    format!("it timed out after {after:?}; raise its `timeout`")
                }
                Ending::Cancelled | Ending::NeverStarted => {
                    return Err(Failure::cancelled());
                }
            };
            if retries == spec.retries {
                let has_failed_build = self.keep_failed_build(scratch, &request);
                return Err(Failure { has_failed_build, ..Failure::new(message) });
            }
            retries += 1;
            writeln!(log, "mlb: {message}; retry {retries} of {}", spec.retries)?;
            self.build.warn(format!(
                "`{}`: {message}; retry {retries} of {}",
                self.build.spec.name, spec.retries
            ));
        }
    }

    /// What the step has used of the host. If it has a result, the user is told what makes that hard to hit.
    fn host_use(&self, has_succeeded: bool) -> io::Result<HostUse> {
        let Usage { used, missed, changed } = self.watch.usage(&self.secrets.redactor)?;
        let name = &self.build.spec.name;
        let warning = match (changed, missed) {
            (Some(what), _) => Some(format!(
                "`{name}` will run again next time, as the host's {what} changed while it ran"
            )),
            (None, Some(why)) => {
                Some(format!("`{name}` depends on all that it sees of the host, as {why}"))
            }
            (None, None) => None,
        };
        let warning = warning.filter(|_| has_succeeded && self.build.step.spec.cache);
        warning
            .into_iter()
            .for_each(|warning| self.build.warn(self.secrets.redactor.text(&warning)));
        Ok(used)
    }

    /// The variables that are not in the key. Those in the key are set later, and so override them.
    fn unkeyed_env(&self) -> BTreeMap<String, String> {
        let passed = self.build.step.spec.pass_env.iter();
        let mut env = self.network.env.clone();
        if self.build.confinement == Confinement::None && self.build.share.gpus == 0 {
            env.extend(Gpus::hiding());
        }
        env.extend(
            passed.filter_map(|passed| {
                Some((passed.name.clone(), passed.value_on(self.build.host)?))
            }),
        );
        env.extend(self.secrets.env.clone());
        env.extend(self.cache_env.clone());
        env.insert("MLB_CPUS".into(), self.build.share.cpus.to_string());
        env.insert("MLB_MEMORY".into(), self.build.share.memory.to_string());
        env
    }

    /// Adds a script's `env`, `out` and `PATH`. In that, `tools` (empty, or ending in a colon) comes
    /// before the `system`'s folders.
    fn add_own_env(&self, env: &mut BTreeMap<String, String>, system: &str, tools: &str) {
        let (spec, view) = (&self.build.step.spec, &self.build.step.view);
        env.extend(spec.env.clone());
        let bins = self.bin_folders();
        let rest = spec.env.get("PATH").map_or(system, String::as_str);
        env.insert("PATH".into(), format!("{bins}{tools}{rest}"));
        env.insert("out".into(), view.place.clone());
    }

    /// The `bin` folder of `$out` and of each input, each followed by a colon.
    fn bin_folders(&self) -> String {
        let view = &self.build.step.view;
        let inputs = self
            .build
            .inputs
            .mounted
            .iter()
            .filter(|input| !input.is_image)
            .map(|input| &input.place);
        let places = (!view.is_image()).then_some(&view.place).into_iter().chain(inputs);
        places.map(|place| format!("{place}/bin:")).collect()
    }

    /// Mounts `$out`, unless that is the root, then the inputs and the symlinks to them.
    fn tree_mounts(&self, attempt_dir: &AttemptDir, owners: Owners) -> Result<Vec<Mount>, Failure> {
        let view = &self.build.step.view;
        let mount = |name: &str, place: &str, checkout: &Checkout| {
            let layers = self.build.layers(attempt_dir, name, Shown::at(place, checkout, owners));
            layers.map(|layers| Mount::new(place, Source::Tree(layers)))
        };
        let mut mounts = Vec::new();
        match &self.build.inputs.base {
            _ if view.is_image() => {}
            Some(base) => mounts.push(mount(OUTPUT, &view.place, base)?),
            None => mounts.push(attempt_dir.empty(OUTPUT, 0o755, &view.place)?),
        }
        for input in &self.build.inputs.mounted {
            let name = format!("input-{:.16}", mlb_store::FileId::of(input.place.as_bytes()));
            mounts.push(mount(&name, &input.place, &input.checkout)?);
        }
        let aliases = view.aliases.iter();
        mounts
            .extend(aliases.map(|(alias, place)| Mount::new(alias, Source::Symlink(place.into()))));
        Ok(mounts)
    }

    fn gpu_mounts(&self, folder: &Path, env: &mut BTreeMap<String, String>) -> Vec<Mount> {
        self.build.runner.gpus.mounts(
            self.build.share.gpus,
            &folder.join("gpu"),
            self.build.confinement,
            env,
        )
    }

    /// Takes what the command wrote to `$out` into the store.
    fn capture(&self, attempt_dir: &AttemptDir) -> Result<Checkout, Failure> {
        let (folder, secrets) = (&attempt_dir.path.join(OUTPUT), &self.secrets);
        let image = self.image.as_ref().filter(|_| self.build.step.view.is_image());
        let metadata_table =
            image.map(|it| attempt_dir.tree_mode.metadata_in(folder, &it.tree)).transpose()?;
        let metadata = match metadata_table.as_ref().zip(image) {
            None => Metadata::Plain,
            Some((metadata_table, image)) if self.build.has_one_id() => {
                let user = self.build.account(image)?.user;
                Metadata::OneOwner(metadata_table, user.uid, user.gid)
            }
            Some((metadata_table, _)) => Metadata::Whole(metadata_table),
        };
        let globs = &self.build.step.spec.exclude;
        let exclude = |path: &Path, is_folder| globs.matches(path, is_folder);
        let veto = |path: &Path| secrets.veto(&folder.join(path), path);
        let base = image.or(self.build.inputs.base.as_ref());
        let delays = write_order::delays(folder, base, self.build.action.is_some())?;
        Ok(self.build.store.capture(&Capture {
            folder,
            base,
            may_be_a_layer: true,
            is_overlay: attempt_dir.tree_mode == TreeMode::Overlay
                || (image.is_some() && self.working_copy.is_some()),
            metadata,
            times: Times::Fixed(&delays),
            exclude: (!globs.is_empty()).then_some(&exclude),
            veto: (!secrets.is_empty()).then_some(&veto),
            similar: &self.build.similar_trees(),
        })?)
    }
}
