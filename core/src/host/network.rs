//! The caller's proxy, certificate and mirror settings, for steps with `network`. They say how to
//! reach packages, not which, so they stay out of keys.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::Host;
use crate::sandbox::{Mount, layout};

const PROXIES: [&str; 4] = ["http_proxy", "https_proxy", "ftp_proxy", "all_proxy"];
const VARIABLES: &[&str] = &[
    "no_proxy",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "PIP_CERT",
    "PIP_CLIENT_CERT",
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS",
    "PIP_NO_INDEX",
    "PIP_TRUSTED_HOST",
    "PIP_PROXY",
    "PIP_DEFAULT_TIMEOUT",
    "PIP_TIMEOUT",
    "PIP_RETRIES",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_NATIVE_TLS",
    "UV_INSECURE_HOST",
    "CONDA_CHANNEL_ALIAS",
    "CONDA_SSL_VERIFY",
    "MAMBA_CHANNEL_ALIAS",
    "MAMBA_SSL_VERIFY",
    "NPM_CONFIG_REGISTRY",
    "npm_config_registry",
    "GOPROXY",
    "HF_ENDPOINT",
];
const PIP_KEYS: &[&str] = &[
    "index-url",
    "extra-index-url",
    "find-links",
    "no-index",
    "trusted-host",
    "cert",
    "client-cert",
    "proxy",
    "timeout",
    "retries",
];
const CONDA_KEYS: &[&str] = &[
    "channel-alias",
    "default-channels",
    "custom-channels",
    "mirrored-channels",
    "ssl-verify",
    "proxy-servers",
];

#[derive(Default)]
pub(crate) struct NetworkSettings {
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) mounts: Vec<Mount>,
    /// Their addresses are masked in logs.
    pub(crate) proxies: Vec<String>,
    /// From URLs in the settings. They are treated as secrets.
    pub(crate) passwords: Vec<String>,
}

impl NetworkSettings {
    pub(crate) fn of(host: &Host) -> Self {
        let mut settings = Self::default();
        let proxies: Vec<String> =
            PROXIES.iter().flat_map(|name| [(*name).to_owned(), name.to_uppercase()]).collect();
        for name in proxies.iter().map(String::as_str).chain(VARIABLES.iter().copied()) {
            if let Some(value) = host.variable(name) {
                settings.env.insert(name.into(), value.into());
                settings.follow(value);
            }
        }
        settings
            .proxies
            .extend(proxies.iter().filter_map(|name| host.variable(name)).map(str::to_owned));

        let in_home = |file| host.home().map(|home| home.join(file));
        let config =
            host.variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| in_home(".config"));
        let named = |variable| host.variable(variable).map(PathBuf::from);
        settings.copy_config(in_home(".pip/pip.conf"), ".pip/pip.conf", PIP_KEYS);
        settings.copy_config(
            named("PIP_CONFIG_FILE").or(config.map(|config| config.join("pip/pip.conf"))),
            ".config/pip/pip.conf",
            PIP_KEYS,
        );
        settings.copy_config(
            named("CONDARC").or_else(|| in_home(".condarc")),
            ".condarc",
            CONDA_KEYS,
        );
        settings
    }

    fn copy_config(&mut self, file: Option<PathBuf>, in_home: &str, keys: &[&str]) {
        if let Some(text) = file.and_then(|file| fs::read_to_string(file).ok()) {
            let kept = only_keys(&text, keys);
            self.follow(&kept);
            self.mounts.push(Mount::file(Path::new(layout::HOME).join(in_home), kept));
        }
    }

    /// Shows the files that a setting names, and notes the passwords in its URLs.
    fn follow(&mut self, setting: &str) {
        let words = setting.split(|c: char| c.is_whitespace() || "=\"'".contains(c));
        for word in words.chain([setting]) {
            let path = Path::new(word.strip_prefix("file://").unwrap_or(word));
            if path.is_absolute()
                && !layout::would_be_covered_by(path)
                && let Ok(real) = path.canonicalize()
            {
                self.mounts.extend(Mount::host_by_both_names(path, real));
            }
            let authority = word.split_once("://").and_then(|(_, rest)| rest.split('/').next());
            if let Some((login, _)) = authority.and_then(|authority| authority.rsplit_once('@')) {
                self.passwords
                    .push(login.split_once(':').map_or(login, |(_, password)| password).to_owned());
            }
        }
    }
}

/// Keeps the headers of an INI or YAML file, and the given keys with their continuation lines.
/// Other keys, such as pip's `user`, would change what a step builds.
fn only_keys(config: &str, keys: &[&str]) -> String {
    let mut keeping = false;
    let mut keep = |line: &&str| {
        if line.starts_with(|c: char| c.is_alphabetic() || c == '[') {
            let key = line.split(['=', ':']).next().unwrap_or_default().trim().replace('_', "-");
            keeping = line.starts_with('[') || keys.contains(&key.as_str());
        }
        keeping && !line.trim_start().starts_with(['#', ';'])
    };
    config
        .trim_start_matches('\u{feff}')
        .lines()
        .filter(&mut keep)
        .map(|line| format!("{line}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mirror_settings_are_kept() {
        let pip = "[global]\r\nindex_url = https://example.org/simple\nuser = true\ntrusted-host =\n  example.org\n";
        assert_eq!(
            only_keys(pip, PIP_KEYS),
            "[global]\nindex_url = https://example.org/simple\ntrusted-host =\n  example.org\n"
        );
        let conda = "envs_dirs:\n- /data\ndefault_channels:\n- https://example.org/main\n";
        assert_eq!(only_keys(conda, CONDA_KEYS), "default_channels:\n- https://example.org/main\n");
    }
}
