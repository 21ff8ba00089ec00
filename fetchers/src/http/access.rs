//! The logins and certificates with which a user's own tool would reach its servers.

use mlb_store::cloud::Tls;
use url::Url;

#[derive(Clone, Debug, Default)]
pub(crate) struct Access {
    /// URLs whose user and password, or whose conda token, also serve other files on the same host.
    pub(crate) logins: Vec<String>,
    pub(crate) tls: Tls,
    /// The hosts whose certificates are not checked, each perhaps with a port.
    pub(crate) insecure_hosts: Vec<String>,
}

impl Access {
    pub(super) fn tls_for(&self, url: &Url) -> Tls {
        let host = url.host_str().unwrap_or_default();
        let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
        let is_this = |name: &String| {
            let name = name.rsplit("://").next().unwrap_or_default().trim_end_matches('/');
            name == host || name == with_port
        };
        let trusts_any = self.tls.trusts_any || self.insecure_hosts.iter().any(is_this);
        Tls { trusts_any, ..self.tls.clone() }
    }

    /// conda's solvers leave the token of `/t/TOKEN/channel` out of their answers, or mask it.
    pub(crate) fn with_token(&self, address: &str) -> String {
        let restore = |login: &String| {
            let (login, mut url) = (Url::parse(login).ok()?, Url::parse(address).ok()?);
            let (token, channel) = split_token(login.path())?;
            let path = split_token(url.path()).map_or(url.path(), |(_, rest)| rest).to_owned();
            (login.origin() == url.origin() && path.starts_with(channel)).then_some(())?;
            url.set_path(&format!("/t/{token}{path}"));
            Some(url.into())
        };
        self.logins.iter().find_map(restore).unwrap_or_else(|| address.into())
    }
}

fn split_token(path: &str) -> Option<(&str, &str)> {
    let rest = path.strip_prefix("/t/")?;
    Some(rest.split_at(rest.find('/').unwrap_or(rest.len())))
}
