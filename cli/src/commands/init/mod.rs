//! `mlb init`: reads a project's files, and writes a recipe that builds it.

mod compilers;
mod dependencies;
mod draft;
mod package;
mod platform;
mod pyproject;
mod python;
mod python_version;
mod recipe;
mod setuptools;
mod steps;
mod survey;
mod test_suite;
mod wheel_steps;
mod workspace;
mod workspace_steps;

use std::io::Write;
use std::path::Path;

use mlb_core::{Recipe, TextFile};

use self::platform::Platform;
use self::survey::Survey;
use crate::error::{CliError, Result};
use crate::ui::format::shell_word;
use crate::ui::json::Reply;
use crate::ui::terminal::note;

pub(super) fn init(folder: &Path, host_tools: bool, reply: &mut Reply) -> Result {
    let path = folder.join("mlb.toml");
    let path = path.strip_prefix(".").unwrap_or(&path);
    if path.symlink_metadata().is_ok() {
        let message = format!("{} exists, and mlb init never overwrites it", path.display());
        return Err(CliError::usage(message).hint("edit it, or move it away to start again"));
    }
    let cannot_write = |error: std::io::Error| {
        CliError::usage(&error)
            .hint("name a folder that you can write to")
            .hint_if_any(mlb_store::io_hint(&error))
    };
    fs_err::create_dir_all(folder).map_err(cannot_write)?;

    let mut survey = Survey::new(folder);
    let platform = if host_tools { Platform::Host } else { Platform::Pinned };
    let recipe::Written { text, targets } = recipe::write(&mut survey, platform)?;
    let file = TextFile { path: path.to_owned(), text };
    Recipe::parse(&file).map_err(|diagnostic| CliError::in_recipe(diagnostic, &file))?;
    let mut created = fs_err::File::create_new(path).map_err(cannot_write)?;
    created.write_all(file.text.as_bytes()).inspect_err(|_| {
        // Half a recipe would be in the way of the next attempt.
        let _ = fs_err::remove_file(path);
    })?;

    match survey.found.is_empty() {
        true => {
            note("found no Python project, environment.yml or Dockerfile, so this is a starter")
        }
        false => note(format_args!("found {}", survey.found.join(", "))),
    }
    for remark in &survey.notes {
        note(format_args!("note: {remark}"));
    }
    note(format_args!("wrote {}; next:", path.display()));
    if folder != Path::new(".") {
        note(format_args!("  cd {}", shell_word(folder)));
    }
    for (arguments, effect) in targets {
        note(format_args!("  {:<27} # {effect}", format!("mlb {arguments}")));
    }
    reply.set("recipe", std::path::absolute(path)?.to_string_lossy());
    reply.set("found", survey.found);
    reply.set("notes", survey.notes);
    Ok(())
}
