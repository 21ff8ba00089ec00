"""What a suite is given: the user's choices, a scratch folder, and somewhere to put its samples."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from harness import Command, Sample, measure, run
from results import Record, Row, Series

T = TypeVar("T")


@dataclass
class Bench:
    binary: Path
    work: Path
    scratch: Path
    turns: int
    smoke: bool
    rows: list[str] | None
    peers: str
    docker_host: str | None
    real_results: int
    started: str
    record: Record

    def size(self, full: int, smoke: int) -> int:
        return smoke if self.smoke else full

    def wants(self, row: str) -> bool:
        return self.rows is None or row in self.rows

    def declare(self, row: str, title: str, peer: str = "") -> None:
        """Rows that are not picked are declared too, which keeps their order."""
        earlier = self.record.rows.get(row)
        same = earlier is not None and earlier.title == title
        self.record.rows[row] = Row(title, peer, earlier.series if earlier and same else {})

    def admits(self, peer: str, rows: Sequence[str], missing: str) -> bool:
        """Whether the peer is to run. If it should and cannot, its rows say so."""
        rows = [row for row in rows if self.wants(row)]
        named = any(self.record.rows[row].peer == peer for row in rows)
        if not rows or self.peers == "none" or (self.peers == "main" and not named):
            return False
        for row in rows:
            if missing and not self.record.rows[row].measured(peer):
                self.record.rows[row].series[peer] = Series(self.started, missing=missing)
        return not missing

    def add(self, row: str, contender: str, sample: Sample) -> None:
        """Replaces the contender's samples from earlier runs."""
        if not self.wants(row):
            return
        series = self.record.rows[row].series
        if contender not in series or series[contender].run != self.started:
            series[contender] = Series(self.started)
        series[contender].samples.append(replace(sample, stdout=""))
        print(f"  {row}: {contender}: {sample.seconds:.3f} s", file=sys.stderr)

    def race(self, row: str, turns: int, contenders: dict[str, Callable[[], Sample]]) -> None:
        for turn in range(turns):
            for name in in_turn(list(contenders), turn):
                self.add(row, name, contenders[name]())

    @contextmanager
    def folder(self) -> Iterator[Path]:
        path = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            yield path
        finally:
            remove(path)

    def mlb(
        self, recipe: Path, store: Path, *arguments: str | Path, env: dict[str, str] | None = None
    ) -> Sample:
        """Hides the user's remotes, indexes, keys and limits, which a benchmark must not reach."""
        ours = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("MLB_", "AWS_", "PIP_", "UV_")) or name == "MLB_SANDBOX"
        }
        ours |= {"XDG_CONFIG_HOME": str(self.scratch / "no-config"), **(env or {})}
        command: Command = [self.binary, *arguments, "-f", recipe, "--store", store, "--json"]
        sample = measure(command, ours)
        transfer = sample.reply()["transfer"]
        if transfer["requests"]:
            sample.moved_bytes = transfer["bytes_up"] + transfer["bytes_down"]
            sample.requests = transfer["requests"]
        return sample


@dataclass
class Suite:
    title: str
    run: Callable[[Bench], None]
    rows: Sequence[str]
    disk_gigabytes: int
    # Downloads what it needs into the work folder.
    fetch: Callable[[Bench], object] = lambda _: None


def in_turn(contenders: Sequence[T], turn: int) -> list[T]:
    """Nobody always goes first."""
    return list(reversed(contenders) if turn % 2 else contenders)


def remove(*folders: Path) -> None:
    for folder in folders:
        try:
            shutil.rmtree(folder)
        except FileNotFoundError:
            pass
        except PermissionError:
            # Nix's folders are read-only.
            run(["chmod", "-R", "u+rwX", folder])
            shutil.rmtree(folder)
