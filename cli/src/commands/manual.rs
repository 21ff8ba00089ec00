//! `mlb completions`, `mlb man` and `mlb schema`: files that describe mlb to other programs.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Args;
use crate::error::{CliError, Result};
use crate::ui::json::Reply;
use crate::ui::terminal::{note, print};

const SCHEMA: &str = include_str!("../../../docs/mlb.schema.json");

pub(super) fn completions(args: &Args, shell: Shell, reply: &mut Reply) -> Result {
    // clap_complete panics on a closed pipe, so it writes to memory first.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "mlb", &mut script);
    let script = String::from_utf8_lossy(&script);
    if args.json {
        reply.set("script", script)
    } else {
        print(script.trim_end())
    };
    Ok(())
}

pub(super) fn man(folder: &Path) -> Result {
    let written = fs_err::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Args::command(), folder));
    written.map_err(|error| {
        CliError::failed("cannot write the pages").hint("name a folder of your own").because(&error)
    })?;
    note(format_args!("wrote mlb.1, and a page for each command, to {}", folder.display()));
    Ok(())
}

pub(super) fn schema(args: &Args, reply: &mut Reply) -> Result {
    if args.json {
        let schema: serde_json::Value = serde_json::from_str(SCHEMA).expect("the tests parse it");
        reply.set("schema", schema);
    } else {
        print(SCHEMA.trim_end());
    }
    Ok(())
}
