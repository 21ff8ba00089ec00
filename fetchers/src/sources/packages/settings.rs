//! Reads the user's settings for pip, uv and conda. uv resolves with pip's where it has none of its own,
//! and mlb downloads with the logins and certificates of all three.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mlb_store::cloud::Variables;
use mlb_store::read_text;
use url::Url;
use yaml_rust2::{Yaml, YamlLoader};

use super::pyproject;
use crate::Fetcher;
use crate::http::Access;

const MAX_FILE: u64 = 1 << 20;
const UV_DEFAULTS: [&str; 2] = ["UV_DEFAULT_INDEX", "UV_INDEX_URL"];
const UV_OTHERS: [&str; 3] = ["UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"];

/// Replaces each `${NAME}`, as pip, uv and conda do.
pub(super) fn expand(text: &str, variables: &Variables) -> String {
    let mut parts = text.split("${");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |text, part| {
        let known = |(name, rest)| Some(format!("{}{rest}", variables.get(name)?));
        text + &part.split_once('}').and_then(known).unwrap_or_else(|| format!("${{{part}"))
    })
}

fn texts_of(files: impl IntoIterator<Item = Option<PathBuf>>) -> impl Iterator<Item = String> {
    files.into_iter().flatten().filter_map(|file| read_text(&file, MAX_FILE).ok())
}

fn under(variables: &Variables, variable: &str, file: &str) -> Option<PathBuf> {
    Some(Path::new(variables.get(variable)?).join(file))
}

fn in_config(variables: &Variables, file: &str) -> Option<PathBuf> {
    Some(variables.file("XDG_CONFIG_HOME", ".config")?.join(file))
}

fn with_login(url: &str, user: Option<&str>, password: Option<&str>) -> Option<String> {
    let mut url = Url::parse(url).ok()?;
    let encode = |text| {
        percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
    };
    user.or(password)?;
    url.set_username(&encode(user.unwrap_or_default())).ok()?;
    url.set_password(password.map(encode).as_deref()).ok()?;
    Some(url.into())
}

/// pip's options, by their long names. Variables win over files, and later files over earlier ones.
fn pip_options(variables: &Variables) -> BTreeMap<String, String> {
    let files = [
        Some("/etc/xdg/pip/pip.conf".into()),
        Some("/etc/pip.conf".into()),
        under(variables, "HOME", ".pip/pip.conf"),
        in_config(variables, "pip/pip.conf"),
        under(variables, "VIRTUAL_ENV", "pip.conf"),
        variables.get("PIP_CONFIG_FILE").map(PathBuf::from),
    ];
    let has_files = variables.get("PIP_CONFIG_FILE") != Some("/dev/null");
    let mut sections = BTreeMap::<String, BTreeMap<String, String>>::new();
    for text in texts_of(files.into_iter().filter(|_| has_files)) {
        let (mut section, mut key) = ("", String::new());
        for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
            let options = sections.entry(section.into()).or_default();
            if line.starts_with('[') {
                section = line.trim().trim_matches(['[', ']']);
            } else if line.starts_with(char::is_whitespace) {
                options.entry(key.clone()).or_default().extend([" ", line.trim()]);
            } else if let Some((name, value)) = line.split_once(['=', ':']) {
                key = name.trim().to_lowercase().replace('_', "-");
                options.insert(key.clone(), value.trim().into());
            }
        }
    }
    let of_variables =
        variables.0.iter().filter(|(_, value)| !value.is_empty()).filter_map(|(name, value)| {
            Some((name.strip_prefix("PIP_")?.to_lowercase().replace('_', "-"), value.clone()))
        });
    let of_files =
        ["global", "download", "install"].into_iter().filter_map(|it| sections.remove(it));
    of_files.flatten().chain(of_variables).collect()
}

/// The tables of settings that uv reads when it works in `folder`.
fn uv_tables(variables: &Variables, folder: &Path) -> Vec<toml::Table> {
    let parse = |text: String| text.parse::<toml::Table>().ok();
    let of_folder = |folder: &Path| {
        let own = texts_of([Some(folder.join("uv.toml"))]).find_map(parse);
        own.or_else(|| {
            pyproject::uv_table(&parse(read_text(&folder.join("pyproject.toml"), MAX_FILE).ok()?)?)
                .cloned()
        })
    };
    let files = [
        variables.get("UV_CONFIG_FILE").map(PathBuf::from),
        in_config(variables, "uv/uv.toml"),
        Some("/etc/uv/uv.toml".into()),
    ];
    let tables = Vec::from_iter(
        folder.ancestors().filter_map(of_folder).chain(texts_of(files).filter_map(parse)),
    );
    let of_pip = tables.iter().filter_map(|table| table.get("pip")?.as_table().cloned());
    of_pip.chain(tables.clone()).collect()
}

fn strings_in(value: Option<&toml::Value>) -> Vec<String> {
    let items =
        value.map_or(&[][..], |it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    items.iter().filter_map(|item| Some(item.as_str()?.into())).collect()
}

/// How to reach the Python indexes.
#[derive(Default)]
pub(super) struct PythonSettings {
    /// What uv gets beyond the user's variables. Passwords thus stay off its command line.
    pub(super) env: BTreeMap<String, String>,
    pub(super) flags: Vec<&'static str>,
    /// The files of constraints that the user has for every installation.
    pub(super) constraints: Vec<String>,
    /// Whether uv is told to leave packages out of its answers.
    pub(super) omits_packages: bool,
    /// The indexes that have names, with their logins. uv asks some of these only for certain packages.
    pub(super) named: Vec<String>,
    pub(super) access: Access,
}

impl PythonSettings {
    /// `poetrys` are the names and URLs of the indexes in a `poetry.lock`.
    pub(super) fn read(fetcher: &Fetcher, folder: &Path, poetrys: &[(String, String)]) -> Self {
        let (variables, mut settings) = (fetcher.variables, Self::default());
        let tables = uv_tables(variables, folder);
        let all =
            |key| Vec::from_iter(tables.iter().flat_map(move |table| strings_in(table.get(key))));
        let indexes = tables.iter().filter_map(|table| table.get("index")?.as_array()).flatten();
        let field = |index: &toml::Value, key| Some(index.get(key)?.as_str()?.to_owned());
        let words = |names: &'static [&str]| {
            names.iter().filter_map(|name| variables.get(name)).flat_map(str::split_whitespace)
        };

        let of_variables = words(&UV_DEFAULTS).chain(words(&UV_OTHERS)).map(|word| {
            match word.split_once("=http") {
                Some((name, rest)) if !name.contains('/') => {
                    (Some(name.to_owned()), format!("http{rest}"))
                }
                _ => (None, word.to_owned()),
            }
        });
        let of_files =
            indexes.clone().filter_map(|index| Some((field(index, "name"), field(index, "url")?)));
        for (name, url) in of_variables.chain(of_files) {
            settings.add_index(variables, name.map(|name| format!("UV_INDEX_{name}")), url);
        }
        for (name, url) in poetrys {
            settings.add_index(variables, Some(format!("POETRY_HTTP_BASIC_{name}")), url.clone());
        }
        let of_poetry = &settings.named[settings.named.len() - poetrys.len()..];
        if !poetrys.is_empty() {
            settings.env.insert("UV_INDEX".into(), of_poetry.join(" "));
            // The lock has exact versions and their hashes, so any index may serve them.
            settings.env.insert("UV_INDEX_STRATEGY".into(), "unsafe-best-match".into());
        }
        settings.constraints = words(&["UV_CONSTRAINT"]).map(String::from).collect();
        settings.omits_packages =
            !all("no-emit-package").is_empty() && variables.get("UV_NO_CONFIG").is_none();
        let access = &mut settings.access;
        access
            .logins
            .extend(["index-url", "extra-index-url", "find-links"].into_iter().flat_map(all));
        access.logins.extend(stored_logins(variables));
        access.insecure_hosts.extend(
            words(&["UV_INSECURE_HOST"]).map(String::from).chain(all("allow-insecure-host")),
        );
        access.tls.identity.extend(variables.get("SSL_CLIENT_CERT").map(PathBuf::from));

        let has_default = words(&UV_DEFAULTS).next().is_some()
            || !all("index-url").is_empty()
            || indexes
                .clone()
                .any(|index| index.get("default").and_then(toml::Value::as_bool) == Some(true));
        let has_others = words(&UV_OTHERS).next().is_some()
            || indexes.count() + all("extra-index-url").len() > 0;
        settings.take_from_pip(variables, has_default, has_default || has_others);
        settings
    }

    /// `prefix` begins the names of the variables that may hold the index's login.
    fn add_index(&mut self, variables: &Variables, prefix: Option<String>, url: String) {
        let prefix =
            prefix.map(|it| it.to_uppercase().replace(|c: char| !c.is_alphanumeric(), "_"));
        let part = |ending| variables.get(&format!("{}_{ending}", prefix.as_ref()?));
        let url = with_login(&url, part("USERNAME"), part("PASSWORD")).unwrap_or(url);
        self.named.extend(prefix.is_some().then(|| url.clone()));
        self.access.logins.push(url);
    }

    fn take_from_pip(&mut self, variables: &Variables, uv_has_default: bool, uv_has_any: bool) {
        let pip = pip_options(variables);
        let words =
            |name| Vec::from_iter(pip.get(name).into_iter().flat_map(|it| it.split_whitespace()));
        let is_set = |name| {
            pip.get(name)
                .is_some_and(|it| ["1", "true", "yes", "on"].contains(&&*it.to_lowercase()))
        };
        let file =
            |name| pip.get(name).map(String::as_str).filter(|path| Path::new(path).is_file());
        let mut set = |name: &str, values: &[&str], separator| {
            if !values.is_empty() && variables.get(name).is_none() {
                self.env.insert(name.into(), values.join(separator));
            }
        };
        let bundle = file("cert")
            .or(variables.get("REQUESTS_CA_BUNDLE").filter(|it| Path::new(it).is_file()));
        // By itself, uv would not trust a company's authority that the system does.
        let default = mlb_store::cloud::Tls::default_bundle(variables);
        set("SSL_CERT_FILE", bundle.or(default.as_ref().and_then(|it| it.to_str())).as_slice(), "");
        set("SSL_CLIENT_CERT", file("client-cert").as_slice(), "");
        set("UV_INSECURE_HOST", &words("trusted-host"), " ");
        if !uv_has_default {
            set("UV_DEFAULT_INDEX", &words("index-url"), " ");
            set("UV_EXTRA_INDEX_URL", &words("extra-index-url"), " ");
            // pip passes over a folder that is not there.
            let mut links = words("find-links");
            links.retain(|link| link.contains("://") || Path::new(link).exists());
            set("UV_FIND_LINKS", &links, ",");
            self.flags.extend(is_set("no-index").then_some("--no-index"));
        }
        if !uv_has_any {
            // pip takes the best version of all indexes, and uv the first index that has the project.
            set("UV_INDEX_STRATEGY", &["unsafe-best-match"], "");
            set("UV_PRERELEASE", is_set("pre").then_some("allow").as_slice(), "");
        }
        self.constraints.extend(words("constraint").into_iter().map(String::from));
        let addresses = ["index-url", "extra-index-url", "find-links"].into_iter().flat_map(words);
        self.access.logins.extend(addresses.map(String::from));
        self.access.insecure_hosts.extend(words("trusted-host").into_iter().map(String::from));
        self.access.tls.authorities.extend(bundle.map(PathBuf::from));
        if self.access.tls.identity.is_empty() {
            self.access.tls.identity.extend(file("client-cert").map(PathBuf::from));
        }
    }
}

/// What `uv auth login` has saved.
fn stored_logins(variables: &Variables) -> Vec<String> {
    let usual = || Some(variables.file("XDG_DATA_HOME", ".local/share")?.join("uv/credentials"));
    let folder = variables.get("UV_CREDENTIALS_DIR").map(PathBuf::from).or_else(usual);
    let table = texts_of([folder.map(|it| it.join("credentials.toml"))])
        .find_map(|it| it.parse::<toml::Table>().ok());
    let stored = table.iter().filter_map(|table| table.get("credential")?.as_array()).flatten();
    let login = |entry: &toml::Value| {
        let field = |key| entry.get(key)?.as_str();
        with_login(field("service")?, field("username"), field("password"))
    };
    stored.filter_map(login).collect()
}

/// How to reach the conda channels.
pub(super) struct CondaSettings {
    /// The addresses of conda-forge, from the first to try.
    pub(super) conda_forge: Vec<String>,
    pub(super) access: Access,
}

impl CondaSettings {
    /// `channels` are those that the source names.
    pub(super) fn read(fetcher: &Fetcher, channels: &[String]) -> Self {
        let variables = fetcher.variables;
        // The first file that has a setting wins.
        let files = [
            variables.get("MAMBARC").map(PathBuf::from),
            variables.get("CONDARC").map(PathBuf::from),
            under(variables, "CONDA_PREFIX", ".condarc"),
            under(variables, "HOME", ".mambarc"),
            under(variables, "HOME", ".condarc"),
            under(variables, "HOME", ".conda/.condarc"),
            in_config(variables, "conda/.condarc"),
            in_config(variables, "conda/condarc"),
            under(variables, "MAMBA_ROOT_PREFIX", ".condarc"),
            under(variables, "CONDA_EXE", "")
                .and_then(|exe| Some(exe.parent()?.parent()?.join(".condarc"))),
            Some("/var/lib/conda/.condarc".into()),
            Some("/etc/conda/.condarc".into()),
            Some("/etc/conda/condarc".into()),
        ];
        let load = |text: String| YamlLoader::load_from_str(&expand(&text, variables)).ok();
        let documents = Vec::from_iter(texts_of(files).filter_map(load).flatten());
        let all = |path: &[&str]| {
            let mut found = Vec::new();
            let at = |document| path.iter().fold(document, |yaml: &Yaml, key| &yaml[*key]);
            documents.iter().for_each(|document| scalars_in(at(document), &mut found));
            found
        };
        let setting = |name: &str| {
            let of_variable = |start| variables.get(&format!("{start}_{}", name.to_uppercase()));
            of_variable("MAMBA")
                .or(of_variable("CONDA"))
                .map(String::from)
                .or(all(&[name]).into_iter().next())
        };

        let mut access = Access::default();
        let named = channels.iter().map(|channel| expand(channel, variables));
        let of_variables = variables
            .get("CONDA_CHANNELS")
            .into_iter()
            .flat_map(|it| it.split(','))
            .map(String::from);
        access.logins =
            named.chain(of_variables).chain(setting("channel_alias")).chain(all(&[])).collect();
        access.logins.retain(|text| text.contains("://"));
        let verify = setting("ssl_verify").unwrap_or_default();
        access.tls.trusts_any = ["false", "no", "0", "<false>"].contains(&&*verify.to_lowercase());
        let bundles =
            [Some(&*verify), variables.get("REQUESTS_CA_BUNDLE"), variables.get("CURL_CA_BUNDLE")];
        access
            .tls
            .authorities
            .extend(bundles.into_iter().flatten().map(PathBuf::from).filter(|it| it.is_file()));
        access.tls.identity.extend(
            ["client_ssl_cert", "client_ssl_cert_key"]
                .into_iter()
                .filter_map(setting)
                .map(PathBuf::from),
        );

        let at_server = |server: String| format!("{}/conda-forge", server.trim_end_matches('/'));
        let mut conda_forge = all(&["mirrored_channels", "conda-forge"]);
        conda_forge.extend(all(&["custom_channels", "conda-forge"]).into_iter().map(at_server));
        conda_forge.extend(
            access
                .logins
                .iter()
                .map(|url| url.trim_end_matches('/').to_owned())
                .filter(|url| url.ends_with("/conda-forge")),
        );
        let by_default = conda_forge.is_empty().then(|| env!("DEFAULT_CHANNEL_ALIAS").to_owned());
        conda_forge.extend(setting("channel_alias").or(by_default).map(at_server));
        Self { conda_forge, access }
    }
}

fn scalars_in(yaml: &Yaml, found: &mut Vec<String>) {
    match yaml {
        Yaml::String(text) => found.push(text.clone()),
        Yaml::Boolean(flag) => found.push(flag.to_string()),
        Yaml::Array(items) => items.iter().for_each(|item| scalars_in(item, found)),
        Yaml::Hash(table) => table.values().for_each(|item| scalars_in(item, found)),
        _ => {}
    }
}
