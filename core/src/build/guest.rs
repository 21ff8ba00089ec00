//! A command of the user's, on the user's terminal, in place of a step's script.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlb_store::{Checkout, Node, Tree};

use super::attempt_dir::AttemptDir;
use super::materials::Input;
use super::saved_files::{self, WrittenFolder};
use super::{Failure, Job};
use crate::sandbox::layout::{self, SYSTEM_FOLDERS};
use crate::sandbox::{
    Confinement, Ending, HELD_PLACES, InteractiveMode, Launcher, Mount, Request, Source,
    UserStreams,
};

/// They name the host's own programs and libraries.
const NOT_FOR_IMAGES: [&str; 6] =
    ["PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "SHELL", "TMPDIR", "PWD"];

pub(crate) struct InteractiveCommand<'a> {
    /// If it is empty, a shell.
    pub(crate) command: &'a [String],
    pub(crate) user_streams: &'a UserStreams,
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn shell(image: Option<&Checkout>) -> Vec<String> {
    // A distribution's bashrc would replace the prompt.
    match image.map_or(Some("/bin/bash"), super::in_image::bash_in) {
        Some(bash) => vec![bash.into(), "--norc".into()],
        None => vec!["/bin/sh".into()],
    }
}

impl Job<'_> {
    fn attend(&self, request: &Request, launcher: &Launcher) -> Result<i32, Failure> {
        match launcher.run(request, None, &mut io::sink())? {
            Ending::Exited(status) => Ok(status),
            _ => Err(mlb_store::Error::Cancelled.into()),
        }
    }

    /// In the step's sandbox, or among its `remains`. What the guest does to a cache is thrown away.
    pub(crate) fn admit_guest(
        &self,
        failed_build: Option<&Path>,
        guest: &InteractiveCommand,
    ) -> Result<i32, Failure> {
        let image = self.image()?;
        let image = image.as_ref();
        let mut given = self.unkeyed_inputs(image)?;
        given.folder_caches.iter_mut().for_each(|cache| cache.keep_off_the_host());
        let fresh = self.store.scratch()?;
        let attempt_dir = AttemptDir {
            path: failed_build.unwrap_or(fresh.path()),
            confinement: self.confinement,
        };
        let lent = self.lend(&given.folder_caches, &attempt_dir)?;
        let mut request = self.request(image, &attempt_dir, &given, &lent)?;

        let script: Vec<_> = request.command.iter().map(|word| quoted(word)).collect();
        let env = &mut request.env;
        env.insert("MLB_RUN".into(), script.join(" "));
        env.insert("PS1".into(), format!("({}) $PWD $ ", self.name));
        env.extend(self.host.variable("TERM").map(|kind| ("TERM".into(), kind.into())));
        request.command =
            if guest.command.is_empty() { shell(image) } else { guest.command.into() };
        request.joins_caller = !guest.user_streams.has_terminal;
        request.interactive = Some(if failed_build.is_some() {
            InteractiveMode::InFailedBuild
        } else {
            InteractiveMode::InStep
        });
        let status = self.with_caches(image, &given, Some(guest.user_streams), |launcher| {
            self.attend(&request, launcher)
        });
        if failed_build.is_some() {
            super::failed_build::remove_secrets(request.written_folders(), &given.secrets)?;
        }
        status
    }

    /// The step's inputs at their places, with the caller's `folder`, home, variables and network.
    pub(crate) fn host_guest(
        &self,
        folder: &Path,
        guest: &InteractiveCommand,
    ) -> Result<i32, Failure> {
        // Not in scratch space, which is swept away if mlb is killed.
        let kept = self.store.folder_to_keep()?;
        let working = &kept.join(".running");
        fs_err::create_dir(working)?;
        let mut written = Vec::new();
        let status = self.request_for_guest(working, folder, guest).and_then(|mut request| {
            written = self.written_folders(&request);
            request.kept = written.iter().map(|written| written.folder.clone()).collect();
            let launcher = Launcher {
                user_streams: Some(guest.user_streams),
                on_wait: self.on_wait,
                warn: self.warn,
                ..Launcher::new(&self.host.executable, &self.host.env, self.cancel)
            };
            self.attend(&request, &launcher)
        });
        let saved = saved_files::gather(&written, &kept)?;
        saved_files::tidy(working)?;
        if !saved.is_empty() {
            (self.warn)(format!(
                "the command wrote {} outside your folders; that is kept under {} until you remove it",
                mlb_store::some_paths(&saved),
                kept.display()
            ));
        }
        status
    }

    fn written_folders(&self, request: &Request) -> Vec<WrittenFolder> {
        let root = request.image.as_ref().zip(self.materials.base.as_ref());
        let root = root.map(|(image, base)| (&image.root.upper, Path::new("/"), Some(&base.tree)));
        let mounted = request.mounts.iter().filter_map(|mount| {
            let is_here = |input: &&Input<Checkout>| matches!(&mount.source, Source::Tree(layers) if layers.checkout == input.checkout.path);
            let input = self.materials.inputs.iter().find(is_here);
            Some((mount.source.behind()?, &*mount.target, input.map(|input| &input.checkout.tree)))
        });
        let describe =
            |(folder, place, before): (&PathBuf, &Path, Option<&Arc<Tree>>)| WrittenFolder {
                folder: folder.clone(),
                place: place.into(),
                before: before.cloned().map(Node::Folder),
            };
        root.into_iter().chain(mounted).map(describe).collect()
    }

    fn request_for_guest(
        &self,
        working: &Path,
        folder: &Path,
        guest: &InteractiveCommand,
    ) -> Result<Request, Failure> {
        let attempt_dir = AttemptDir { path: working, confinement: self.confinement };
        let mut request = match &self.materials.base {
            Some(image) => self.guest_in_image(image, &attempt_dir, folder)?,
            None => {
                let mut env: BTreeMap<_, _> = self.host.env.0.clone().into_iter().collect();
                let path = self.host.variable("PATH").unwrap_or(layout::SYSTEM_PATH);
                env.insert("PATH".into(), format!("{}{path}", self.bin_folders()));
                if self.confinement == Confinement::None {
                    let places = self.materials.inputs.iter().map(|input| &*input.place);
                    let held: Vec<_> = places.chain(self.host.variable(HELD_PLACES)).collect();
                    env.insert(HELD_PLACES.into(), held.join(":"));
                }
                Request {
                    confinement: self.confinement,
                    scratch: attempt_dir.path.into(),
                    mounts: self.tree_mounts(&attempt_dir, |_| None)?,
                    workdir: folder.into(),
                    env,
                    interactive: Some(InteractiveMode::OnHost),
                    ..Request::default()
                }
            }
        };
        request.command = guest.command.into();
        request.joins_caller = !guest.user_streams.has_terminal;
        Ok(request)
    }

    fn guest_in_image(
        &self,
        image: &Checkout,
        attempt_dir: &AttemptDir,
        folder: &Path,
    ) -> Result<Request, Failure> {
        let hides_image = |own: &Path| {
            SYSTEM_FOLDERS
                .iter()
                .chain(&["/usr/bin", "/usr/lib"])
                .any(|needed| Path::new(needed).starts_with(own))
                || layout::is_kernels(&own.to_string_lossy())
        };
        let home = self.host.home().filter(|home| home.is_dir() && !hides_image(home));
        let mut own = Vec::new();
        for path in home.into_iter().chain(Some(folder).filter(|folder| !hides_image(folder))) {
            own.push(Mount::new(path, Source::Shared(fs_err::canonicalize(path)?)));
        }
        let given = self.unkeyed_inputs(Some(image))?;
        let mut request = self.request_in_image(image, attempt_dir, &given, &own)?;
        if hides_image(folder) {
            (self.warn)(format!(
                "{} would hide the image's own, so the command does not see it",
                folder.display()
            ));
        } else {
            request.workdir = folder.into();
        }
        for of_steps in ["out", "SOURCE_DATE_EPOCH", "MLB_CPUS", "MLB_MEMORY"] {
            request.env.remove(of_steps);
        }
        let is_passed = |name: &str| {
            !NOT_FOR_IMAGES.contains(&name)
                && !given.network.env.contains_key(name)
                && (name != "HOME" || home.is_some())
        };
        request.env.extend(self.host.env.0.clone().into_iter().filter(|(name, _)| is_passed(name)));
        Ok(Request { interactive: Some(InteractiveMode::InImage), ..request })
    }
}
