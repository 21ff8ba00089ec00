//! Pointing a step's tools at its caches.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use mlb_store::{Checkout, EntryCache, FileId, Key, Node};

use super::{Failure, Job};
use crate::caches::{Tool, ccache_variables, toolchain};
use crate::dockerfile::action::Action;
use crate::host::guard;
use crate::sandbox::layout::{CACHE_PORT, IN_IMAGE, SYSTEM_PATH, cache_folder};
use crate::sandbox::{Access, Confinement, Mount, Source};

const SYSTEM_BAZELRC: &str = "/etc/bazel.bazelrc";

/// Where a step finds mlb's cache server.
#[derive(Default)]
pub(super) struct Endpoint {
    pub(super) prefix: String,
    port: u16,
    /// With a network of its own, the step's sandbox listens, on this port.
    pub(super) port_inside: Option<u16>,
}

impl Job<'_> {
    pub(super) fn toolchain(&self, image: Option<&Checkout>, is_tool: fn(&str) -> bool) -> Key {
        let path = match self.action {
            Some(Action::Run(run)) => run.env.get("PATH").map(String::as_str),
            _ => self.materials.config.variable("PATH"),
        };
        let base = self.materials.base.iter().filter(|_| !self.step.view.is_image());
        let trees = base.chain(
            self.materials
                .inputs
                .iter()
                .filter(|input| !input.is_image)
                .map(|input| &input.checkout),
        );
        let image = image.map(|image| (&image.tree, path.unwrap_or(SYSTEM_PATH)));
        toolchain::identify(self.derivation, image, trees.map(|checkout| &checkout.tree), is_tool)
    }

    pub(super) fn entry_caches(
        &self,
        image: Option<&Checkout>,
    ) -> Result<Vec<(Tool, EntryCache<'_>)>, Failure> {
        let mut caches = Vec::new();
        for name in &self.step.spec.caches {
            let settings = self.cache_settings(name);
            if let (Some(tool), None) = (Tool::named(name), settings.path) {
                // Bazel's actions also run whatever Python they find.
                let is_tool =
                    if tool == Tool::Bazel { guard::is_guarded } else { guard::is_compiler };
                let scope = tool.scope(self.toolchain(image, is_tool), self.store);
                caches.push((
                    tool,
                    EntryCache::new(self.store, self.remotes, scope, settings.limits, self.warn)?,
                ));
            }
        }
        Ok(caches)
    }

    /// Also gives the listener, where the step shares the host's loopback.
    pub(super) fn endpoint(&self) -> io::Result<(Endpoint, Option<TcpListener>)> {
        if !self.step.spec.network && self.confinement == Confinement::Namespaces {
            return Ok((
                Endpoint { prefix: String::new(), port: CACHE_PORT, port_inside: Some(CACHE_PORT) },
                None,
            ));
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let prefix = format!("/{:.32}", FileId::of(&mlb_store::random()?));
        Ok((
            Endpoint { prefix, port: listener.local_addr()?.port(), port_inside: None },
            Some(listener),
        ))
    }

    /// The variables and files that do it.
    pub(super) fn point_tools(
        &self,
        endpoint: &Endpoint,
        image: Option<&Checkout>,
        has_secrets: bool,
    ) -> io::Result<(BTreeMap<String, String>, Vec<Mount>)> {
        let (mut env, mut mounts) = (Vec::new(), Vec::new());
        for name in &self.step.spec.caches {
            let url = format!("http://127.0.0.1:{}{}/{name}", endpoint.port, endpoint.prefix);
            let (folder, is_served) =
                (cache_folder(name), self.cache_settings(name).path.is_none());
            match name.as_str() {
                "ccache" => {
                    // By default it knows a compiler by its time, which is the same for all in a tree.
                    env.push(("CCACHE_COMPILERCHECK", "content".into()));
                    // No secret can be found in what is compressed.
                    env.extend(has_secrets.then(|| ("CCACHE_NOCOMPRESS", "1".into())));
                    env.extend(is_served.then(|| ccache_variables(&url)).into_iter().flatten());
                    // Its counters and temporary files must stay out of the output.
                    let own = if image.is_some() {
                        format!("{IN_IMAGE}/ccache")
                    } else {
                        format!("{}/.cache/ccache", self.own_folders().home)
                    };
                    mounts.extend(image.map(|_| Mount::new(&own, Source::Empty(0o1777))));
                    env.push(("CCACHE_DIR", if is_served { own } else { folder }));
                }
                "bazel" => {
                    // What is not downloaded at once could be gone when the build needs it.
                    let flags = match is_served {
                        true => format!(
                            "--remote_cache={url} --remote_upload_local_results --remote_download_outputs=all --remote_timeout=600"
                        ),
                        false => format!("--disk_cache={folder}"),
                    };
                    let mut text = Vec::new();
                    if let Some((image, (real, Node::File(_)))) = image.and_then(|image| {
                        Some((image, image.tree.follow(Path::new(SYSTEM_BAZELRC))?))
                    }) {
                        text = fs_err::read(image.path.join(real))?;
                    }
                    text.extend(format!("\nbuild {flags}\n").bytes());
                    let file = if image.is_some() {
                        SYSTEM_BAZELRC.into()
                    } else {
                        format!("{}/.bazelrc", self.own_folders().home)
                    };
                    // Unconfined, other users could read the URL's secret.
                    let mode = if image.is_some() { 0o444 } else { 0o400 };
                    mounts.push(Mount::new(file, Source::File(text, Access::roots(mode))));
                    env.push(("MLB_BAZEL_FLAGS", flags));
                }
                "pip" => env.push(("PIP_CACHE_DIR", folder)),
                // It cannot link from the cache, which is another mount.
                "uv" => env.extend([("UV_CACHE_DIR", folder), ("UV_LINK_MODE", "copy".into())]),
                "conda" => env.push(("CONDA_PKGS_DIRS", folder)),
                _ => {}
            }
        }
        Ok((env.into_iter().map(|(name, value)| (name.into(), value)).collect(), mounts))
    }
}
