//! What a script sees on the host's root: its trees, the host's system and tools, and its variables.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;

use super::Command;
use crate::runner::attempt_dir::AttemptDir;
use crate::sandbox::layout::{self, EMPTY_WORKDIR, SYSTEM_PATH, TOOLS, is_system};
use crate::sandbox::{Access, Confinement, Mount, Request};

impl Command<'_> {
    pub(super) fn request_on_host(
        &self,
        attempt_dir: &AttemptDir,
        caches: &[Mount],
    ) -> io::Result<Request> {
        let (spec, view, own) =
            (&self.build.step.spec, &self.build.step.view, self.build.own_folders());
        let trees = self.tree_mounts(attempt_dir, |_| None)?;
        let (shown, host_paths) = self.shown_of_host(&trees)?;
        let epoch = mlb_store::EPOCH.to_string();
        let fixed = [
            ("HOME", &*own.home),
            ("USER", layout::USER),
            ("LOGNAME", layout::USER),
            ("SHELL", "/bin/bash"),
            ("LANG", "C.UTF-8"),
            ("TZ", "UTC"),
            ("SOURCE_DATE_EPOCH", &epoch),
        ];
        let mut env = BTreeMap::from(fixed.map(|(name, value)| (name.into(), value.into())));
        let (mut mounts, mut tools) = (Vec::new(), format!("{TOOLS}:"));
        if self.build.confinement == Confinement::Namespaces {
            mounts.extend(self.build.runner.host.system().mounts(spec.network));
            mounts.extend(self.hidden_folders(&host_paths));
            mounts.push(attempt_dir.empty("var-tmp", 0o755, "/var/tmp")?);
        } else {
            env.insert("TMPDIR".into(), own.tmp.clone());
            mounts.push(Mount::empty(&own.extras));
            if shown.iter().any(|mount| mount.target.starts_with(TOOLS)) {
                mounts.push(Mount::empty(TOOLS));
            } else {
                tools.clear();
            }
        }
        // Later entries win, so nothing outside the key can override what is in it.
        env.extend(self.unkeyed_env());
        self.add_own_env(&mut env, SYSTEM_PATH, &tools);

        mounts.extend(shown);
        for (name, target) in [("tmp", &own.tmp), ("home", &own.home), ("build", &own.build)] {
            mounts.push(attempt_dir.empty(name, 0o755, target)?);
        }
        let gpus = self.gpu_mounts(Path::new(&own.extras), &mut env);
        mounts.extend(
            gpus.into_iter().filter(|mount| !(is_system(&mount.target) && mount.target.exists())),
        );
        mounts.extend(trees);
        mounts.extend_from_slice(caches);
        mounts.extend(self.secrets.mounts(Access::owned_by_root(0o400)));
        mounts.push(Mount::file(&own.script, spec.run.as_str()));
        Ok(Request {
            confinement: self.build.confinement,
            scratch: attempt_dir.path.into(),
            image: None,
            mounts,
            network: spec.network,
            workdir: if view.workdir == EMPTY_WORKDIR { own.build } else { view.workdir.clone() }
                .into(),
            env,
            command: ["/bin/bash", "-euo", "pipefail", &own.script].map(String::from).into(),
            ..Request::default()
        })
    }

    fn programs(&self) -> impl Iterator<Item = &crate::host::tools::Program> {
        self.build.tools().flat_map(|tool| &tool.programs)
    }

    /// The mounts for tools, `host_paths` and network settings. It also gives the real paths of `host_paths`.
    fn shown_of_host(&self, trees: &[Mount]) -> io::Result<(Vec<Mount>, Vec<PathBuf>)> {
        let programs = || self.programs();
        let has_system_path = !self.build.step.spec.env.contains_key("PATH");
        let mut shown: Vec<Mount> =
            programs().flat_map(|program| program.mounts(has_system_path)).collect();
        let is_unclaimed =
            |alias: &Mount| programs().all(|program| !alias.target.ends_with(&program.name));
        shown.extend(programs().flat_map(|program| program.aliases()).filter(is_unclaimed));
        shown.extend(self.network.mounts.iter().cloned());
        let mut host_paths = Vec::new();
        for path in &self.build.step.host_paths {
            let real = fs::canonicalize(path)?;
            shown.extend(Mount::host_by_both_names(path, real.clone()));
            host_paths.push(real);
        }
        let mut mounts: Vec<Mount> = Vec::new();
        for mount in shown {
            if let Some(tree) = trees.iter().find(|tree| mount.target.starts_with(&tree.target)) {
                let (path, place) = (mount.target.display(), tree.target.display());
                return Err(io::Error::other(format!(
                    "the host's {path} would lie inside the tree at {place}; give that tree another `place`"
                )));
            }
            // Of two tools with one name, the first gets it.
            if mounts.iter().all(|known| known.target != mount.target) {
                mounts.push(mount);
            }
        }
        Ok((mounts, host_paths))
    }

    fn installations(&self) -> impl Iterator<Item = &PathBuf> {
        self.programs().flat_map(|program| program.installation.folders())
    }

    fn comes_with_tools(&self, path: &Path, host_paths: &[PathBuf]) -> bool {
        let is_asked_for = host_paths.iter().any(|asked| path.starts_with(asked));
        !is_asked_for
            && (is_system(path) || self.installations().any(|folder| path.starts_with(folder)))
    }

    /// Covers the project, the home and the store where they lie in a system folder such as `/usr/src`.
    fn hidden_folders(&self, host_paths: &[PathBuf]) -> impl Iterator<Item = Mount> {
        let private = [
            Some(&*self.build.spec.project),
            self.build.host.home(),
            Some(self.build.store.root()),
        ];
        let private = private.into_iter().filter_map(|folder| folder?.canonicalize().ok());
        private
            .filter(|folder| {
                self.comes_with_tools(folder, host_paths)
                    && !layout::is_reserved(&folder.to_string_lossy())
            })
            .map(Mount::empty)
    }
}
