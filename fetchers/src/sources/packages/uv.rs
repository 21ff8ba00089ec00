//! Running uv, which resolves Python packages and says where they are. mlb downloads them itself.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use fs_err as fs;
use mlb_store::{FileId, Lock};

use super::choice::Located;
use super::programs;
use super::pylock::Pylock;
use super::requirements::Wheels;
use super::settings::{PythonSettings, expand};
use super::solver::Complaint;
use crate::error::Result;
use crate::pin::Package;
use crate::python::target::ARCH;
use crate::{Error, Fetcher};

const CACHE: &str = "uv";
const STAND_IN: [(&str, &str); 2] = [
    ("mlb_stand_in.py", include_str!("stand_in.py")),
    ("mlb_stand_in.pth", "import mlb_stand_in\n"),
];
/// How the `UV_` variables start that say where packages are, how to reach them, and which are
/// allowed. Any other is for the user's own calls, and must not change a pin that everyone shares.
const TAKEN_FROM_USER: [&str; 18] = [
    "CONCURRENT_",
    "CONFIG_FILE",
    "CONSTRAINT",
    "CREDENTIALS_",
    "DEFAULT_INDEX",
    "EXCLUDE_NEWER",
    "EXTRA_INDEX_URL",
    "FIND_LINKS",
    "HTTP_",
    "INDEX",
    "INSECURE_HOST",
    "KEYRING_",
    "NATIVE_TLS",
    "NO_CONFIG",
    "NO_INDEX",
    "OFFLINE",
    "REQUEST_TIMEOUT",
    "SYSTEM_CERTS",
];

pub(super) struct Uv<'a> {
    pub(super) fetcher: &'a Fetcher<'a>,
    pub(super) wheels: &'a Wheels,
    pub(super) settings: PythonSettings,
}

/// One call of `uv pip compile`.
#[derive(Default)]
pub(super) struct Compile<'a> {
    pub(super) wanted: &'a [String],
    pub(super) constraints: &'a [&'a str],
    pub(super) flags: &'a [&'a str],
    /// Whether this resolves the list itself, with its `pyproject.toml` files and its `--no-binary`.
    pub(super) is_whole_list: bool,
    /// Indexes to ask beside the usual ones.
    pub(super) indexes: &'a [String],
    /// The metadata of projects, each by the id that [`Compiled::Asks`] gave it.
    pub(super) known: Option<&'a BTreeMap<String, String>>,
}

pub(super) enum Compiled {
    Solved(Pylock),
    /// uv needs the metadata of these projects. Each has an id and a folder.
    Asks(Vec<(String, PathBuf)>, Complaint),
    Failed(Complaint),
}

impl<'a> Uv<'a> {
    pub(super) fn new(fetcher: &'a Fetcher, wheels: &'a Wheels) -> Self {
        let folder = wheels.project_folder().unwrap_or(fetcher.project);
        let mut settings =
            PythonSettings::read(fetcher, folder, &wheels.requirements.named_indexes);
        let written = wheels.requirements.addresses().map(|it| expand(it, fetcher.variables));
        settings.access.logins.splice(0..0, written);
        settings
            .access
            .insecure_hosts
            .extend(wheels.requirements.values_of("--trusted-host").map(String::from));
        Self { fetcher, wheels, settings }
    }

    /// The cache is mlb's, since the metadata in it comes from mlb's sandbox.
    fn command(&self, arguments: &[&str]) -> Result<Command> {
        let fetcher = self.fetcher;
        let mut uv = fetcher.variables.command(programs::uv(fetcher)?);
        let is_taken = |name: &str| TAKEN_FROM_USER.iter().any(|start| name.starts_with(start));
        let names = fetcher.variables.0.keys();
        for name in names.filter(|name| name.strip_prefix("UV_").is_some_and(|it| !is_taken(it))) {
            uv.env_remove(name);
        }
        uv.current_dir(fetcher.project).args(arguments).envs(&self.settings.env);
        uv.args(["--no-python-downloads", "--color=never", "--cache-dir"]);
        // uv writes URLs into its cache, and a variable in one may hold a secret.
        uv.arg(match self.wheels.requirements.addresses().any(|url| url.contains("${")) {
            true => fetcher.run_folder()?.join(CACHE),
            false => fetcher.store.upstream_path(CACHE)?,
        });
        Ok(uv)
    }

    fn run(&self, name: &str, uv: &mut Command) -> Result<Result<String, Complaint>> {
        let _lock = self.fetcher.store.lock_upstream(CACHE, self.fetcher.cancel)?;
        let answer = self.fetcher.run(name, uv)?;
        let errors = answer.stderr.lines().filter(|line| !line.starts_with("warning:"));
        let complaint = || Complaint(Vec::from_iter(errors).join("\n"));
        Ok(answer.succeeded.then(|| answer.text()).ok_or_else(complaint))
    }

    /// Makes a venv at `path` with these wheels. No code of theirs runs.
    pub(super) fn make_venv(
        &self,
        python: &Path,
        path: &Path,
        wheels: &[PathBuf],
    ) -> Result<PathBuf> {
        let failed = |said: Complaint| said.to_error("uv cannot make a venv", "check your Python");
        let mut make = self.command(&["venv", "--no-project", "--no-config"])?;
        make.arg("--python").arg(python).arg(path);
        self.run("venv", &mut make)?.map_err(failed)?;
        let program = path.join("bin/python");
        if !wheels.is_empty() {
            let mut install = self.command(&[
                "pip",
                "install",
                "--no-config",
                "--no-index",
                "--no-deps",
                "--link-mode=copy",
            ])?;
            install.arg("--python").arg(&program).args(wheels);
            self.run("pip install", &mut install)?.map_err(failed)?;
        }
        Ok(program)
    }

    /// The Python that uv works with: one in which no build backend runs. It is kept, since uv
    /// examines each new one. It may be used while the lock is held.
    fn stand_in(&self) -> Result<(PathBuf, Lock)> {
        let Fetcher { store, cancel, .. } = self.fetcher;
        let python = programs::python(self.fetcher, None)?;
        let name = format!("resolver-{}", FileId::of(python.program.as_os_str().as_bytes()));
        let (lock, folder) = (store.lock_upstream(&name, cancel)?, store.upstream_path(&name)?);
        let site = folder.join(format!("lib/python3.{}/site-packages", python.minor));
        let is_there = |(name, text): &(&str, &str)| {
            fs::read_to_string(site.join(name)).is_ok_and(|found| found == *text)
        };
        if !STAND_IN.iter().all(is_there) {
            mlb_store::remove_all(&folder)?;
            self.make_venv(&python.program, &folder, &[])?;
            STAND_IN.iter().try_for_each(|(name, text)| fs::write(site.join(name), text))?;
        }
        Ok((folder.join("bin/python"), lock))
    }

    pub(super) fn compile(&self, job: &Compile) -> Result<Compiled> {
        let Wheels { requirements, target, extras, groups, .. } = self.wheels;
        self.fetcher.go_online("uv")?;
        // The lists may hold an index's password, so their folder is private, short-lived and outside the store.
        let lists = tempfile::tempdir()?;
        let write = |name: &str, text: &str| {
            let path = lists.path().join(name);
            fs::write(&path, text).map(|()| path)
        };
        write(
            "answers.json",
            &serde_json::json!(job.known.unwrap_or(&BTreeMap::new())).to_string(),
        )?;
        let mut uv =
            self.command(&["pip", "compile", "--format=pylock.toml", "--no-build-isolation"])?;
        let (python, _lock) = self.stand_in()?;
        uv.env("MLB_METADATA", lists.path()).arg("--python").arg(python);
        // uv knows only some versions of glibc. mlb chooses among the wheels that it lists.
        let glibc = match target.glibc {
            ..=17 => 17,
            18..=28 => 28,
            newer => newer.clamp(31, 40),
        };
        uv.args(["--python-version", &target.python.full()])
            .args(&self.settings.flags)
            .args(job.flags);
        uv.args(["--python-platform", &format!("{ARCH}-manylinux_2_{glibc}")]);
        uv.args(requirements.values_of("--pre").map(|_| "--prerelease=allow").take(1));
        uv.arg(write("requirements.in", &requirements.file_with(job.wanted, job.is_whole_list))?);
        uv.arg("-c").arg(write("constraints.in", &job.constraints.join("\n"))?);
        if job.is_whole_list && !requirements.is_from_lock {
            uv.args(self.settings.constraints.iter().flat_map(|file| ["-c", file]));
        }
        // These override the user's settings for their own `uv pip compile`, which may name a file to write.
        uv.args(["--no-universal", "--output-file"]).arg(lists.path().join("pylock.toml"));
        if let Some(folder) = self.wheels.project_folder() {
            uv.arg("--project").arg(folder);
        }
        for project in requirements.projects.iter().filter(|_| job.is_whole_list) {
            uv.arg(project).args(
                groups.iter().flatten().map(|it| format!("--group={}:{it}", project.display())),
            );
        }
        uv.args(
            extras.iter().filter(|_| job.is_whole_list).map(|extra| format!("--extra={extra}")),
        );
        if !job.indexes.is_empty() {
            uv.env("UV_INDEX", job.indexes.join(" ")).env("UV_INDEX_STRATEGY", "unsafe-best-match");
        }
        // uv would let these variables override the index that the file names.
        if requirements.values_of("--index-url").next().is_some() {
            uv.env_remove("UV_DEFAULT_INDEX").env_remove("UV_INDEX_URL");
        }
        Ok(
            match (
                self.run("pip compile", &mut uv)?,
                fs::read_to_string(lists.path().join("asked")),
            ) {
                (Ok(lock), _) => {
                    Compiled::Solved(Pylock::parse(&lock)?.with_paths_from(lists.path()))
                }
                (Err(said), Ok(asked)) => {
                    let projects = asked.split_terminator('\0').filter_map(|it| it.split_once(' '));
                    Compiled::Asks(
                        projects.map(|(id, folder)| (id.into(), folder.into())).collect(),
                        said,
                    )
                }
                (Err(said), Err(_)) => Compiled::Failed(said),
            },
        )
    }

    /// What the `uv.lock` in `folder` has for the source's extras and groups, without the project itself.
    pub(super) fn export(&self, folder: &Path) -> Result<Pylock> {
        let mut uv =
            self.command(&["export", "--frozen", "--format=pylock.toml", "--no-emit-project"])?;
        let (python, _lock) = self.stand_in()?;
        uv.current_dir(folder).arg("--python").arg(python);
        if self.wheels.is_whole_workspace {
            uv.args(["--all-packages", "--no-emit-workspace"]);
        }
        uv.args(self.wheels.extras.iter().map(|extra| format!("--extra={extra}")));
        uv.args(self.wheels.groups.iter().map(|_| "--no-default-groups"));
        uv.args(self.wheels.groups.iter().flatten().map(|group| format!("--group={group}")));
        let remedy = "correct `extras` or `groups`, or run `uv lock`";
        Pylock::parse(
            &self
                .run("export", &mut uv)?
                .map_err(|said| said.to_error("uv cannot read its lock", remedy))?,
        )
    }

    /// Where the indexes have these packages.
    pub(super) fn locate(&self, packages: &[&Package]) -> Result<Vec<Located>> {
        let (mut found, mut complaint) = (Vec::<Located>::new(), None);
        // Of several indexes that have a version, uv names only one.
        let named = &self.settings.named;
        for indexes in [&named[..]]
            .into_iter()
            .chain(named.chunks(1))
            .chain([&[][..]])
            .take(1 + 2 * named.len())
        {
            let mut left = Vec::from_iter(
                packages.iter().filter(|it| found.iter().all(|file| file.file != it.file)),
            );
            while !left.is_empty() {
                // A build may need another version of a project than the environment has.
                let mut round = BTreeMap::new();
                left.retain(|it| {
                    round.contains_key(&it.project())
                        || round
                            .insert(it.project(), self.wheels.requirements.line_for(it))
                            .is_some()
                });
                let wanted = &Vec::from_iter(round.into_values());
                match self.compile(&Compile {
                    wanted,
                    flags: &["--no-deps"],
                    indexes,
                    ..Compile::default()
                })? {
                    Compiled::Solved(lock) => found.extend(lock.files(self.fetcher.project)),
                    Compiled::Asks(_, said) | Compiled::Failed(said) => {
                        _ = complaint.get_or_insert(said)
                    }
                }
            }
        }
        let is_short = packages.iter().any(|it| found.iter().all(|file| file.file != it.file));
        let remedy = "check your index, use a remote that has this source, or update its pin";
        let error = complaint
            .filter(|_| is_short)
            .map(|said| said.to_error("uv cannot find the pinned packages", remedy));
        error.map_or(Ok(found), Err::<_, Error>)
    }
}
