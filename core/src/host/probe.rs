//! Runs a probe: a script in a recipe whose output is a fact about the machine, such as a driver's version.

use std::path::Path;

use super::Host;

const MAX_OUTPUT: usize = 64 << 10;

/// Why a probe has no answer, worded to follow the probe's name. It holds only text, since a
/// cluster's node sends it to the driver.
#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{0}")]
pub(crate) struct ProbeError(String);

impl ProbeError {
    pub(crate) const HINT: &str = "install what it asks about, or correct its command";

    pub(crate) fn on_node(self) -> Self {
        Self(format!("ran on a node, and {self}"))
    }
}

/// Returns what the script prints, trimmed. `name` is for the log.
pub(crate) fn run(
    name: &str,
    script: &str,
    folder: &Path,
    host: &Host,
) -> Result<String, ProbeError> {
    let _span = tracing::debug_span!("probe", name).entered();
    let output = (host.command("bash"))
        .args(["-o", "pipefail", "-c", script])
        .current_dir(folder)
        .output()
        .map_err(|error| ProbeError(format!("could not start bash: {error}")))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let said = stderr.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
    let answer = str::from_utf8(&output.stdout)
        .ok()
        .filter(|text| text.len() <= MAX_OUTPUT && !text.contains('\0'));
    Err(ProbeError(match answer.map(str::trim) {
        _ if !output.status.success() => format!("failed with {}{said}", output.status),
        None => "printed binary data or more than 64 KiB".into(),
        Some("") => format!("printed nothing{said}"),
        Some(answer) => return Ok(answer.into()),
    }))
}
