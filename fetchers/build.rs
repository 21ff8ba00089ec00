//! Takes the address of conda's public channels from rattler, the library that pixi is built on. mlb
//! needs it only to fetch micromamba, where the user's settings name no other.

use rattler_conda_types::ChannelConfig;

fn main() {
    let alias = ChannelConfig::default_with_root_dir("/".into()).channel_alias;
    println!("cargo::rustc-env=DEFAULT_CHANNEL_ALIAS={alias}");
    println!("cargo::rerun-if-changed=build.rs");
}
