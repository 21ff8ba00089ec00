//! Slurm's own commands: sbatch, squeue and scancel.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use mlb_store::cloud::Variables;

use crate::Failure;
use crate::host::quoted;

/// One line of the queue.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) state: String,
    pub(super) reason: String,
    /// The last line of an mlb that failed before it could send an update.
    pub(super) complaint: Option<String>,
}

pub(super) enum Refusal {
    /// The user has as many jobs as the cluster allows.
    TooMany(String),
    /// The controller did not answer, and may have accepted the job all the same.
    Busy(String),
    Final(String),
}

const COMPLAINT: &str = "mlb: ";

/// The batch script, which holds no secret. No folder is shared with the driver, so an error is
/// passed on in the job's comment.
fn script(mlb: &str) -> String {
    format!(
        r#"#!/bin/sh
trap : TERM
said=$({mlb} job --node "$SLURMD_NODENAME" --cpus "${{SLURM_CPUS_ON_NODE:-0}}" --mebibytes "${{SLURM_MEM_PER_NODE:-0}}" 2>&1) && exit
status=$?
[ -z "$said" ] || scontrol update JobId="$SLURM_JOB_ID" Comment="{COMPLAINT}$(printf %s "$said" | tail -n 1 | cut -c -600)"
exit $status
"#,
        mlb = quoted(mlb)
    )
}

fn run(
    env: &Variables,
    program: &str,
    arguments: &[String],
    input: &str,
) -> Result<String, Failure> {
    let mut env = env.clone();
    // These would hide jobs, or ask questions.
    env.0.retain(|name, _| !name.starts_with("SQUEUE_") && !name.starts_with("SCANCEL_"));
    let mut command = env.command(program);
    // Ctrl-C must not end an sbatch whose job would then be unknown.
    command
        .args(arguments)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| {
        Failure::new(format!(
            "cannot start {program}: {error}; run this where Slurm's commands are on PATH"
        ))
    })?;
    // One that refuses its arguments reads nothing, and says why.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(Failure::new(format!(
            "{program} failed ({})",
            said.trim().replace('\n', "; ")
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Gives the job's id. The job gets all of `env`: a list after `--export` would make Slurm start a
/// login shell on the node.
pub(super) fn submit(env: &Variables, mlb: &str, options: &[String]) -> Result<String, Refusal> {
    let usual = ["--nodes=1", "--ntasks=1", "--chdir=/", "--output=/dev/null"].map(String::from);
    // The driver retries, so that it knows of each attempt.
    let needed = ["--parsable", "--export=ALL", "--no-requeue"].map(String::from);
    let printed = run(env, "sbatch", &[&usual, options, &needed].concat(), &script(mlb)).map_err(
        |Failure { message: why, .. }| {
            let says = |words: &[&str]| words.iter().any(|words| why.contains(words));
            if says(&["MaxSubmit"]) {
                Refusal::TooMany(why)
            } else if says(&["timed out", "Unable to contact", "temporarily"]) {
                Refusal::Busy(why)
            } else if says(&["sbatch failed"]) {
                Refusal::Final(
                    why + "; check `[slurm]`, and the step's cpus, memory, gpus and timeout",
                )
            } else {
                Refusal::Final(why)
            }
        },
    )?;
    // A site's wrapper may print lines before it.
    let id = printed.lines().last().and_then(|line| line.trim().parse::<u64>().ok());
    id.map(|id| id.to_string()).ok_or_else(|| {
        Refusal::Final(format!(
            "sbatch printed {:?} and not a job of this cluster; remove the option that does that",
            printed.trim()
        ))
    })
}

/// All the user's jobs, by their ids. Slurm forgets one some minutes after its end.
pub(super) fn queue(env: &Variables) -> Result<HashMap<String, Entry>, Failure> {
    let user = format!("--user={}", rustix::process::getuid().as_raw());
    let arguments =
        ["--noheader", "--all", "--states=all", "--format=%i|%T|%r|%k", &user].map(String::from);
    let entry = |line: &str| match line.splitn(4, '|').collect::<Vec<_>>()[..] {
        [id, state, reason, comment] => {
            let complaint = comment
                .strip_prefix(COMPLAINT)
                .map(|line| line.trim_start_matches("error: ").into());
            Some((id.into(), Entry { state: state.into(), reason: reason.into(), complaint }))
        }
        _ => None,
    };
    Ok(run(env, "squeue", &arguments, "")?.lines().filter_map(entry).collect())
}

pub(super) fn cancel(env: &Variables, ids: &[String]) -> Result<(), Failure> {
    run(env, "scancel", ids, "").map(drop)
}
