"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
WORK = REPOSITORY / "target" / "bench"

Command = list[str | Path]


@dataclass
class Sample:
    seconds: float
    peak_bytes: int
    stdout: str
    moved_bytes: int = 0

    def reply(self) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(self.stdout)
        return reply


def build_mlb() -> Path:
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=REPOSITORY, check=True)
    return REPOSITORY / "target" / "release" / "mlb"


def measure(command: Command) -> Sample:
    """The time includes a closing `sync`."""
    os.sync()
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        os.sync()
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode != 0:
            sys.exit(f"{command} failed:\n{stderr.read()}")
        return Sample(seconds, usage.ru_maxrss * 1024, stdout.read())


def megabytes(count: float) -> str:
    return f"{count / 1e6:.1f} MB" if count else "-"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")
