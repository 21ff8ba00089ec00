//! Noticing changes in the local wheels, folders, indexes and channels that a list of packages names. Only
//! files of the projects (package names) that the pin has are looked at.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use fs_err as fs;
use mlb_store::FileId;
use url::Url;

use super::environment::SUBDIR;
use super::list::{Request, Wanted};
use super::requirements::{Locked, Wheels};
use super::settings::expand;
use crate::Fetcher;
use crate::error::Result;
use crate::http::{self, local_path};
use crate::pin::{Package, project_of};
use crate::prefix::is_conda_package;
use crate::sources::freshness::{Freshness, Observation};

/// The longest link that is read from an index page.
const MAX_WORD: u64 = 8192;

#[derive(Clone, Copy)]
pub(super) enum Kind<'a> {
    /// One package, with its name in the pin if that is not the file's own.
    File(Option<&'a str>),
    FindLinks,
    Index,
    Channel,
}

fn is_sdist(name: &str) -> bool {
    name.ends_with(".tar.gz") || name.ends_with(".zip")
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The path that an address means, if it is local. A relative one starts at the project, where solvers run.
fn path_of(kind: Kind, address: &str, fetcher: &Fetcher) -> Option<PathBuf> {
    let address = expand(address, fetcher.variables);
    if address.starts_with("file:") || address.contains("://") {
        return local_path(&address);
    }
    if let Some(inside) = address.strip_prefix("~/") {
        return Some(Path::new(fetcher.variables.get("HOME")?).join(inside));
    }
    let is_channel_name = matches!(kind, Kind::Channel) && !address.starts_with(['.', '/']);
    (!is_channel_name).then(|| fetcher.project.join(address))
}

impl Request {
    /// Every address in the list, local or not.
    fn addresses(&self) -> Vec<(Kind<'_>, &str)> {
        match &self.wanted {
            Wanted::Wheels(Wheels { locked: Locked::Choices(choices), .. }) => {
                let files = choices.iter().filter_map(|choice| choice.file());
                files.map(|file| (Kind::File(Some(&file.file)), &*file.url)).collect()
            }
            Wanted::Exactly(files, _) => {
                files.iter().map(|file| (Kind::File(Some(&file.file)), &*file.url)).collect()
            }
            Wanted::Wheels(Wheels { requirements, .. }) => {
                let options =
                    requirements.options.iter().filter_map(|(name, value)| match &**name {
                        "--find-links" => Some((Kind::FindLinks, &**value)),
                        "--index-url" | "--extra-index-url" => Some((Kind::Index, &**value)),
                        _ => None,
                    });
                let lines = requirements
                    .wanted
                    .iter()
                    .map(String::as_str)
                    .chain(requirements.constraints());
                let wheels = lines.filter_map(|line| {
                    let url = &line[line.find("file://")?..];
                    Some((Kind::File(None), &url[..url.rfind(".whl")? + ".whl".len()]))
                });
                options.chain(wheels).collect()
            }
            Wanted::Conda(environment) => {
                let channels =
                    environment.channels.iter().map(|channel| (Kind::Channel, &**channel));
                let of_specs =
                    environment.specs.iter().filter_map(|spec| match spec.split_once("::") {
                        Some((channel, _)) => Some((Kind::Channel, channel)),
                        None => is_conda_package(spec).then_some((Kind::File(None), &**spec)),
                    });
                channels.chain(of_specs).collect()
            }
        }
    }

    /// The local addresses, each with its name in the lock. That name has its position in the list, and not
    /// its path, which differs between machines.
    pub(super) fn locations(&self, fetcher: &Fetcher) -> Vec<(String, Kind<'_>, PathBuf)> {
        let locate = |((kind, address), position)| {
            let name = match kind {
                Kind::File(_) => "file",
                Kind::FindLinks => "find-links",
                Kind::Index => "index",
                Kind::Channel => "channel",
            };
            Some((format!("{name}-{position}"), kind, path_of(kind, address, fetcher)?))
        };
        self.addresses().into_iter().zip(1usize..).filter_map(locate).collect()
    }

    pub(super) fn observe_locations(
        &self,
        fetcher: &Fetcher,
        pinned: &[Package],
    ) -> Result<Vec<Observation>> {
        let projects = pinned.iter().map(Package::project).collect();
        let scanner = Scanner { request: self, fetcher, pinned, projects };
        let mut observations = Vec::new();
        for (key, kind, path) in self.locations(fetcher) {
            let files = match kind {
                _ if !path.exists() => continue,
                Kind::File(name) => {
                    let name = name.map_or_else(|| file_name(&path), str::to_owned);
                    if let Some(Package { sha256, .. }) = pinned.iter().find(|it| it.file == name) {
                        let (project, if_other) = (project_of(&name), Freshness::Changed);
                        observations
                            .extend(fetcher.observe_file(&path, key, &project, sha256, if_other)?);
                    }
                    continue;
                }
                Kind::FindLinks => scanner.find_links(&path)?,
                Kind::Index => scanner.index(&path)?,
                Kind::Channel => scanner.channel(&path)?,
            };
            observations.push(scanner.observe_files(key, files)?);
        }
        Ok(observations)
    }
}

struct Scanner<'a> {
    request: &'a Request,
    fetcher: &'a Fetcher<'a>,
    pinned: &'a [Package],
    /// The projects in `pinned`. Files of other projects may come and go without making the pin stale.
    projects: BTreeSet<String>,
}

impl Scanner<'_> {
    /// Whether a solver could take this file in place of a pinned one.
    fn is_candidate(&self, file: &str) -> bool {
        let fits = match &self.request.wanted {
            Wanted::Wheels(Wheels { target, .. }) => target.rank(file).is_some() || is_sdist(file),
            _ => is_conda_package(file),
        };
        fits && self.projects.contains(&project_of(file))
    }

    fn find_links(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let mut files = if path.is_dir() { entries(path) } else { vec![path.to_owned()] };
        let is_page =
            |file: &&PathBuf| file.extension().is_some_and(|it| it == "html" || it == "htm");
        for page in files.clone().iter().filter(is_page) {
            files.extend(self.listed_in(page)?.into_iter().flatten());
        }
        Ok(files)
    }

    fn index(&self, root: &Path) -> Result<Vec<PathBuf>> {
        let folders = self.projects.iter().map(|project| root.join(project.replace('_', "-")));
        self.listed_or_lying_in(folders, "index.html")
    }

    fn channel(&self, root: &Path) -> Result<Vec<PathBuf>> {
        // A channel's address may already end in its platform.
        let is_subfolder = root.ends_with(SUBDIR) || root.ends_with("noarch");
        let root = root.parent().filter(|_| is_subfolder).unwrap_or(root);
        self.listed_or_lying_in([root.join("noarch"), root.join(SUBDIR)], "repodata.json")
    }

    /// The files that each folder's `listing` names, or without one, those in the folder.
    fn listed_or_lying_in(
        &self,
        folders: impl IntoIterator<Item = PathBuf>,
        listing: &str,
    ) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for folder in folders {
            let listed = self.listed_in(&folder.join(listing))?;
            files.extend(listed.unwrap_or_else(|| entries(&folder)));
        }
        Ok(files)
    }

    /// The candidates that an HTML page or a `repodata.json` names. Both put file names in quotes, so one
    /// scan serves. It streams, since a `repodata.json` may have a gigabyte.
    fn listed_in(&self, listing: &Path) -> Result<Option<Vec<PathBuf>>> {
        let Ok(base) = Url::from_file_path(listing) else { return Ok(None) };
        let projects = Vec::from_iter(self.projects.iter().map(String::as_str)).join(" ");
        let purpose = format!("links to {projects} for {}", self.request.source.spec().digest());
        // A link to a server becomes a path that does not exist, so that only the file's name counts.
        let resolve = |link: &str| {
            let url = base.join(link).ok()?;
            local_path(url.as_str())
                .or_else(|| Some(listing.join(http::file_name(url.as_str()).ok()??)))
        };
        let found = self.fetcher.memoized(listing, &purpose, || {
            let (mut reader, mut word) = (BufReader::new(fs::File::open(listing)?), Vec::new());
            let mut files = BTreeSet::new();
            while reader.by_ref().take(MAX_WORD).read_until(b'"', &mut word)? > 0 {
                self.fetcher.cancel.check()?;
                let text = String::from_utf8_lossy(&word);
                let links = text.split(['"', '\'', '<', '>']).filter_map(|part| {
                    let link = part.rsplit("href=").next()?.split(['#', '?']).next()?;
                    (link.ends_with(".whl") || is_sdist(link) || is_conda_package(link))
                        .then(|| resolve(link))?
                });
                let candidates = links.filter(|path| self.is_candidate(&file_name(path)));
                files.extend(candidates.map(|path| format!("{}\0", path.display())));
                word.clear();
            }
            Ok(files.into_iter().collect())
        })?;
        Ok(found.map(|files| files.split_terminator('\0').map(PathBuf::from).collect()))
    }

    /// Digests each project's files. A pinned file counts by its bytes, and another version only by its
    /// name and size, so that a folder with every release is not read whole.
    fn observe_files(&self, key: String, files: Vec<PathBuf>) -> Result<Observation> {
        let mut observation = Observation { key: Some(key), ..Observation::default() };
        let mut projects = BTreeMap::<_, BTreeSet<_>>::new();
        for path in files {
            let name = file_name(&path);
            if !self.is_candidate(&name) {
                continue;
            }
            let (content, verdict) = match self.pinned.iter().find(|package| package.file == name) {
                None => {
                    (path.metadata().ok().map(|it| it.len().to_string()), Freshness::Unverified)
                }
                Some(package) => match self.fetcher.local_sha256(&path)? {
                    Some(found) if found != package.sha256 => {
                        (Some(found.to_string()), Freshness::Changed)
                    }
                    found => (found.map(|found| found.to_string()), Freshness::Current),
                },
            };
            observation.changed_at = observation.changed_at.max(self.fetcher.change_time(&path));
            let line = format!("{name} {}\n", content.unwrap_or_default());
            projects.entry(project_of(&name)).or_default().insert((verdict, line));
        }
        for (project, files) in projects {
            let verdict = files.last().map_or(Freshness::Current, |(verdict, _)| *verdict);
            let lines: String = files.into_iter().map(|(_, line)| line).collect();
            let digest = format!("{:.32}", FileId::of(lines.as_bytes()));
            observation.projects.insert(project, (digest, verdict));
        }
        Ok(observation)
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
