//! `completions` and `man`.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Args;
use crate::error::CliError;
use crate::json::Reply;
use crate::terminal;

pub(super) fn completions(args: &Args, shell: Shell, reply: &mut Reply) {
    // It would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "mlb", &mut script);
    let script = String::from_utf8_lossy(&script);
    if args.json { reply.set("script", script) } else { terminal::print(script.trim_end()) }
}

pub(super) fn man(folder: &Path) -> Result<(), CliError> {
    let written = fs_err::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Args::command(), folder));
    written.map_err(|error| {
        CliError::failed(format!("cannot write the pages: {error}; name a folder of your own"))
    })?;
    terminal::note(format_args!(
        "wrote mlb.1, and a page for each command, to {}",
        folder.display()
    ));
    Ok(())
}
