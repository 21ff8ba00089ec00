//! Trying out what builds need of this machine.

use std::path::Path;

use mlb_store::{Cancel, Store};

use crate::runner::trial::Trial;
use crate::sandbox::Confinement;
use crate::sandbox::ids::Ids;
use crate::{Failure, Host};

const SUBORDINATE_IDS: &str = "install newuidmap (the package uidmap), and run \
    `sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 $USER`";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Good,
    /// Builds work, but some features do not.
    Limited,
    Broken,
}

#[derive(Debug)]
pub struct Check {
    pub name: String,
    pub health: Health,
    pub finding: String,
    pub remedy: Option<String>,
}

impl Check {
    pub fn good(name: &str, finding: impl Into<String>) -> Self {
        Self { name: name.into(), health: Health::Good, finding: finding.into(), remedy: None }
    }

    pub fn bad(
        name: &str,
        health: Health,
        finding: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { health, remedy: Some(remedy.into()), ..Self::good(name, finding) }
    }
}

/// Each check starts a real sandbox.
pub fn check_sandbox(store: &Store, host: &Host, requires_sandbox: bool) -> Vec<Check> {
    let trial = Trial { store, host, cancel: &Cancel::default() };
    let Err(Failure { message: denial, .. }) = trial.namespaces() else {
        let namespaces = Check::good("namespaces", "steps run in a sandbox");
        let watching = watching(&trial, Confinement::Namespaces);
        return vec![namespaces, overlays(&trial), ids(&trial), watching];
    };
    let binary = std::fs::read_link(&host.executable).unwrap_or(host.executable.clone());
    let remedy = how_to_allow(|path| std::fs::read_to_string(path).unwrap_or_default(), &binary);
    if requires_sandbox {
        let finding = format!("{denial}, and require_sandbox is set");
        return vec![Check::bad("namespaces", Health::Broken, finding, remedy)];
    }
    let mut checks = vec![Check::bad("namespaces", Health::Limited, denial, remedy)];
    match trial.unconfined() {
        Ok(()) => checks.extend([
            Check::good("unconfined", "steps can run without a sandbox, and see the host's files"),
            watching(&trial, Confinement::None),
        ]),
        Err(_) => checks.push(Check::bad(
            "unconfined",
            Health::Broken,
            "steps cannot run without a sandbox either, as /mlb cannot be written to",
            "allow namespaces, or run `sudo install -d -o $USER /mlb`",
        )),
    }
    checks
}

fn watching(trial: &Trial, confinement: Confinement) -> Check {
    match trial.watching(confinement) {
        Ok(()) => Check::good("watching", "a step depends only on what it uses of this machine"),
        Err(failure) => Check::bad(
            "watching",
            Health::Limited,
            format!("{}, so a step depends on all of this machine", failure.message),
            "allow the system call `seccomp`, as a container's default profile does",
        ),
    }
}

fn overlays(trial: &Trial) -> Check {
    match trial.overlay() {
        Ok(()) => Check::good("overlayfs", "steps can write over their inputs"),
        Err(failure) => Check::bad(
            "overlayfs",
            Health::Broken,
            failure.message.split(". It needs").next().unwrap_or_default(),
            "use Linux 5.12 or later, and put the store on ext4, xfs or btrfs with --store or MLB_STORE; or set MLB_SANDBOX=none",
        ),
    }
}

fn ids(trial: &Trial) -> Check {
    match Ids::examine(&trial.host.env) {
        Ids::One => Check::bad(
            "subuids",
            Health::Limited,
            "a step in an image has one user id, so chown and sudo fail there",
            SUBORDINATE_IDS,
        ),
        many => match trial.other_user(many) {
            Ok(()) => Check::good("subuids", "a step in an image can have other users"),
            Err(failure) => {
                Check::bad("subuids", Health::Limited, failure.message, SUBORDINATE_IDS)
            }
        },
    }
}

/// The remedy for namespaces that are refused, judged by the kernel's settings in `/proc`.
fn how_to_allow(read: impl Fn(&str) -> String, binary: &Path) -> String {
    let is = |setting: &str, value| read(&format!("/proc/sys/{setting}")).trim() == value;
    let is_filtered =
        read("/proc/self/status").lines().any(|line| line.split_whitespace().eq(["Seccomp:", "2"]));
    if is_filtered {
        "a system call filter is in force, as in a container; run that with --privileged, or in Kubernetes with privileged: true".into()
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        format!(
            "AppArmor restricts them, as on Ubuntu 24.04. Save this as /etc/apparmor.d/mlb, and run `sudo apparmor_parser -r /etc/apparmor.d/mlb`:\n  \
             abi <abi/4.0>,\n  profile mlb {binary:?} flags=(unconfined) {{ userns, }}\n\
             Or allow every program: `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
        )
    } else if is("user/max_user_namespaces", "0") {
        "run `sudo sysctl user.max_user_namespaces=15000`".into()
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "run `sudo sysctl kernel.unprivileged_userns_clone=1`".into()
    } else {
        "ask for unprivileged user namespaces to be allowed; a container needs --privileged".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_follows_the_kernels_settings() {
        let remedy = |file: &str, text: &str| {
            let read = |path: &str| if path.ends_with(file) { text.into() } else { String::new() };
            how_to_allow(read, Path::new("/opt/my tools/mlb"))
        };
        let of_ubuntu = remedy("apparmor_restrict_unprivileged_userns", "1\n");
        assert!(
            of_ubuntu.contains(r#"profile mlb "/opt/my tools/mlb" flags=(unconfined) { userns, }"#)
        );
        assert!(!remedy("apparmor_restrict_unprivileged_userns", "0\n").contains("AppArmor"));
        assert!(remedy("max_user_namespaces", "0\n").contains("user.max_user_namespaces"));
        assert!(remedy("status", "Name:\tmlb\nSeccomp:\t2\n").contains("container"));
    }
}
