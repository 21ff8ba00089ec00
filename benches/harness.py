"""Runs a command, and measures it."""

import json
import os
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

REPOSITORY = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 1800

Command = Sequence[str | Path]
Environment = Mapping[str, str] | None


class Failure(Exception):
    """Ends one suite. The others go on."""


@dataclass
class Sample:
    seconds: float
    sync_seconds: float
    # Of the largest process. None for a daemon's work.
    peak_bytes: int | None
    # Linux reports no less than this script's own peak, so the command's may be lower.
    peak_is_bound: bool
    moved_bytes: int | None = None
    requests: int | None = None
    # Of the command and of all that it waited for, in the kernel too.
    processor_seconds: float | None = None
    packages_built: int | None = None
    # The share by which the store grew.
    disk_growth: float | None = None
    # By the wall clock, which a step's script can read too.
    ended: float = 0
    stdout: str = ""

    def reply(self) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(self.stdout)
        return reply


def measure(command: Command, env: Environment = None, cwd: Path | None = None) -> Sample:
    """The time includes a closing `sync`, and nothing that was written before."""
    return execute(command, env, cwd, sync=True)


def run(command: Command, env: Environment = None, cwd: Path | None = None) -> str:
    """For work that is not timed."""
    return execute(command, env, cwd, sync=False).stdout


def execute(command: Command, env: Environment, cwd: Path | None, sync: bool) -> Sample:
    with in_memory() as stdout, in_memory() as stderr:
        # A child's peak starts from its parent's, so this process forgets its own.
        Path("/proc/self/clear_refs").write_text("5")
        if sync:
            os.sync()
        started = time.perf_counter()
        with running(command, env, cwd, stdout, stderr) as process:
            watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
            watchdog.daemon = True
            watchdog.start()
            _, status, usage = os.wait4(process.pid, 0)
            exited = time.perf_counter()
            process.returncode = os.waitstatus_to_exitcode(status)
            if sync:
                os.sync()
            synced, ended = time.perf_counter(), time.time()
            watchdog.cancel()
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode != 0:
            said = stdout.read()[-1000:] + stderr.read()[-2000:]
            call = shlex.join(map(str, command))
            raise Failure(f"status {process.returncode} from {call}\n{said}")
        peak = usage.ru_maxrss * 1024
        sample = Sample(synced - started, synced - exited, peak, peak <= own_peak() + 1e6)
        sample.processor_seconds = usage.ru_utime + usage.ru_stime
        sample.ended, sample.stdout = ended, stdout.read()
        return sample


def in_memory() -> IO[str]:
    """On a disk, `sync` would charge a command for what it prints."""
    return open(os.memfd_create("output"), "w+", errors="replace")


def own_peak() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@contextmanager
def running(
    command: Command,
    env: Environment = None,
    cwd: Path | None = None,
    stdout: IO[str] | int | None = None,
    stderr: IO[str] | int | None = None,
) -> Iterator["subprocess.Popen[str]"]:
    """The process does not outlive the block."""
    with subprocess.Popen(
        command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()
