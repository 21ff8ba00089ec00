//! What one run of a step sees: its trees, the host's share, and its variables.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;

use super::Job;
use super::secrets::Secrets;
use crate::host::guard;
use crate::host::network::NetworkSettings;
use crate::host::system::is_system;
use crate::sandbox::layout::{self, EMPTY_WORKDIR, HOME, SCRIPT, SYSTEM_PATH, TMP, TOOLS};
use crate::sandbox::{Mount, Request, Source};

/// The folder in a step's scratch space that holds what it wrote to `$out`.
pub(super) const OUTPUT: &str = "out";

impl Job<'_> {
    pub(super) fn request(
        &self,
        scratch: &Path,
        secrets: &Secrets,
        network: &NetworkSettings,
    ) -> io::Result<Request> {
        let folder = |name: &str| -> io::Result<PathBuf> {
            let path = scratch.join(name);
            fs::create_dir(&path)?;
            // The caller's umask must not reach the step.
            fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
            Ok(path)
        };
        let overlay = |lower: &Path, name: &str| -> io::Result<Source> {
            Ok(Source::Overlay {
                lower: lower.to_owned(),
                upper: folder(name)?,
                work: folder(&format!("{name}.work"))?,
            })
        };
        let view = &self.step.view;
        let output = match &self.base {
            Some(base) => overlay(&base.path, OUTPUT)?,
            None => Source::Writable(folder(OUTPUT)?),
        };
        let mut trees = vec![Mount::new(&view.place, output)];
        for (number, (place, checkout)) in self.inputs.iter().enumerate() {
            trees.push(Mount::new(place, overlay(&checkout.path, &format!("input{number}"))?));
        }

        let mut mounts = self.system.mounts(self.step.spec.network);
        mounts.extend(self.host_mounts(network, &trees)?);
        for (name, target) in
            [("tmp", TMP), ("var-tmp", "/var/tmp"), ("home", HOME), ("build", EMPTY_WORKDIR)]
        {
            mounts.push(Mount::new(target, Source::Writable(folder(name)?)));
        }
        mounts.extend(trees);
        mounts.extend(
            view.aliases
                .iter()
                .map(|(alias, place)| Mount::new(alias, Source::Symlink(place.into()))),
        );
        mounts.extend(secrets.mounts.iter().cloned());
        mounts.push(Mount::file(SCRIPT, self.step.spec.run.as_str()));
        Ok(Request {
            staging: folder("root")?,
            mounts,
            network: self.step.spec.network,
            workdir: view.workdir.clone().into(),
            env: self.env(secrets, network),
            command: ["/bin/bash", "-euo", "pipefail", SCRIPT].map(String::from).into(),
        })
    }

    /// Tools, `host_paths` and network settings, and what must be hidden among them.
    fn host_mounts(&self, network: &NetworkSettings, trees: &[Mount]) -> io::Result<Vec<Mount>> {
        let programs = || self.tools.iter().flat_map(|tool| &tool.programs);
        let has_system_path = !self.step.spec.env.contains_key("PATH");
        let mut shown: Vec<Mount> =
            programs().flat_map(|program| program.mounts(has_system_path)).collect();
        let is_unclaimed =
            |alias: &Mount| programs().all(|program| !alias.target.ends_with(&program.name));
        shown.extend(programs().flat_map(|program| program.aliases()).filter(is_unclaimed));
        shown.extend(network.mounts.iter().cloned());
        let mut host_paths = Vec::new();
        for path in &self.step.host_paths {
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

        let installations: Vec<&PathBuf> =
            programs().flat_map(|program| program.installation.folders()).collect();
        let comes_with_tools = |path: &Path| {
            let is_asked_for = host_paths.iter().any(|asked| path.starts_with(asked));
            !is_asked_for
                && (is_system(path) || installations.iter().any(|folder| path.starts_with(folder)))
        };
        // A checkout or home in `/usr/src`, say, is no part of the system.
        let private = [Some(self.project), self.host.home(), Some(self.store.root())];
        let private = private.into_iter().filter_map(|folder| folder?.canonicalize().ok());
        let hidden: Vec<_> = private
            .filter(|folder| {
                comes_with_tools(folder) && !layout::is_reserved(&folder.to_string_lossy())
            })
            .collect();
        let mut hiding: Vec<_> =
            hidden.iter().map(|folder| Mount::new(folder, Source::Empty)).collect();

        let mut guarded = self.system.guarded.clone();
        guarded
            .extend(installations.iter().flat_map(|folder| guard::guarded_in(&folder.join("bin"))));
        guarded.sort_by(|a, b| a.0.cmp(&b.0));
        guarded.dedup();
        let stub = guard::stub(programs().map(|program| program.name.as_str()));
        for (path, inode) in guarded {
            let is_covered = trees.iter().any(|tree| path.starts_with(&tree.target));
            if comes_with_tools(&path)
                && !is_covered
                && !programs().any(|program| program.is(inode))
            {
                hiding.push(Mount::program(path, stub.clone()));
            }
        }
        Ok([hiding, mounts].concat())
    }

    /// Later entries win, so nothing outside the key can override what is in it.
    fn env(&self, secrets: &Secrets, network: &NetworkSettings) -> BTreeMap<String, String> {
        let (spec, view) = (&self.step.spec, &self.step.view);
        let epoch = mlb_store::EPOCH.to_string();
        let fixed = [
            ("HOME", HOME),
            ("USER", layout::USER),
            ("LOGNAME", layout::USER),
            ("SHELL", "/bin/bash"),
            ("LANG", "C.UTF-8"),
            ("TZ", "UTC"),
            ("SOURCE_DATE_EPOCH", &epoch),
        ];
        let mut env: BTreeMap<String, String> =
            fixed.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        env.extend(network.env.clone());
        env.extend(
            spec.pass_env
                .iter()
                .filter_map(|passed| Some((passed.name.clone(), passed.value_on(self.host)?))),
        );
        env.extend(secrets.env.clone());
        env.extend(spec.env.clone());

        let places = std::iter::once(&view.place).chain(self.inputs.iter().map(|(place, _)| place));
        let bins: String = places.map(|place| format!("{place}/bin:")).collect();
        let rest = spec.env.get("PATH").map_or(SYSTEM_PATH, String::as_str);
        env.insert("PATH".into(), format!("{bins}{TOOLS}:{rest}"));
        env.insert("out".into(), view.place.clone());
        env.insert("MLB_CPUS".into(), self.share.cpus.to_string());
        env.insert("MLB_MEMORY".into(), self.share.memory.to_string());
        env
    }
}
