//! The `mlb` command: arguments, configuration, and rendering of what `mlb-core` reports.

mod args;
mod attach;
mod ci;
mod commands;
mod error;
mod explanation;
mod json;
mod live;
mod progress;
mod project;
mod report;
mod secrets;
mod settings;
mod signals;
mod style;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use self::args::Args;
use self::json::Reply;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == mlb_core::SANDBOX_ARGUMENT) {
        mlb_core::sandbox_main();
    }
    let args = Args::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
            let text = error.to_string();
            let message = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
            Reply::default().print(Some(&secrets::redact(message)));
        }
        // It may quote an argument, and loses its colours only where that holds a secret.
        let (text, status) = (error.to_string(), error.exit_code());
        if error.use_stderr() && secrets::redact(&text) != text {
            terminal::say(secrets::redact(&text).trim_end());
            std::process::exit(status);
        }
        error.exit()
    });

    terminal::set_verbosity(args.verbosity());
    let mut reply = Reply::default();
    let error = commands::run(&args, &mut reply).err();
    if let Some(error) = error.as_ref().filter(|error| !error.rendered.is_empty()) {
        terminal::say(&error.rendered);
        // A step's failure has an annotation of its own.
        if error.is_mistake() {
            ci::annotate(&error.message);
        }
    }
    if args.json {
        reply.print(error.as_ref().map(|error| error.message.as_str()));
    }
    if let Some(error) = terminal::lost_data() {
        terminal::say(format_args!("error: cannot write to stdout: {error}"));
        return ExitCode::FAILURE;
    }
    if error.as_ref().is_some_and(|error| error.dies_of_ctrl_c) {
        let _ = signal_hook::low_level::emulate_default_handler(signal_hook::consts::SIGINT);
    }
    ExitCode::from(error.map_or(0, |error| error.status))
}
