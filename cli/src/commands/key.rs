use std::io::ErrorKind;
use std::path::Path;

use mlb_store::SecretKey;

use crate::args::Args;
use crate::error::{CliError, Result};
use crate::ui::json::Reply;
use crate::ui::terminal::{note, print};

pub(super) fn generate(args: &Args, file: &Path, reply: &mut Reply) -> Result {
    let key = SecretKey::generate(file).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            CliError::usage(format!("{} exists, and may be a key in use", file.display()))
                .hint("name a new file")
        }
        _ => error.into(),
    })?;
    note(format_args!(
        "wrote the secret key to {}; give it to trusted jobs as MLB_SIGNING_KEY, and the public key to all as MLB_TRUSTED_KEYS",
        file.display()
    ));
    reply.set("public_key", key.public().to_string());
    if !args.json {
        print(key.public());
    }
    Ok(())
}
