//! Running one of a recipe's probes.

use std::path::Path;

use super::Host;

/// A probe gives a fact, not a file.
const MAX_OUTPUT: usize = 64 << 10;

/// An error is worded to follow the probe's name.
pub(crate) fn run(script: &str, folder: &Path, host: &Host) -> Result<String, String> {
    let output = (host.command("bash"))
        .args(["-o", "pipefail", "-c", script])
        .current_dir(folder)
        .output()
        .map_err(|error| format!("could not start bash: {error}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let said = stderr.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
    if !output.status.success() {
        return Err(format!("failed with {}{said}", output.status));
    }
    let answer = String::from_utf8(output.stdout)
        .ok()
        .filter(|text| text.len() <= MAX_OUTPUT && !text.contains('\0'));
    match answer.ok_or("printed binary data or more than 64 KiB")?.trim() {
        "" => Err(format!("printed nothing{said}")),
        answer => Ok(answer.into()),
    }
}
