"""Runs a chain of trivial steps over a source of many files: cold, and with nothing to do."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from bench import Bench, Suite
from chains import BuildKitChain, Chain, MlbChain, NixChain
from harness import Failure, Sample, measure, run
from payloads import write_text_files
from programs import lacking

GIT = "git status"
ROWS = ["noop", "cold", "rerun"]
# A run of milliseconds is noisy, and more of them cost little.
SHORT_RUNS_PER_TURN = 10


def project(bench: Bench, name: str, files: int) -> Path:
    write_text_files(bench.scratch / name / "src", files)
    settle()
    return bench.scratch / name


def settle() -> None:
    """git and mlb both read a file again while its times are too recent to be trusted."""
    time.sleep(2.1)


def race_idle(bench: Bench, row: str, contenders: dict[str, Callable[[], Sample]]) -> None:
    settle()
    for contender in contenders.values():
        contender()
    bench.race(row, bench.turns * bench.size(SHORT_RUNS_PER_TURN, 2), contenders)


def git_status(folder: Path) -> Callable[[], Sample]:
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    git = ["git", "-C", str(folder), "-c", "user.name=bench", "-c", "user.email=bench@localhost"]
    run([*git, "init"], env)
    run([*git, "add", "."], env)
    # An automatic gc would go on in the background, beside the timings.
    run([*git, "-c", "gc.auto=0", "commit", "--quiet", "--message", "source"], env)

    def status() -> Sample:
        sample = measure(["git", "status", "--porcelain"], env, folder)
        if sample.stdout:
            raise Failure(f"git sees changes:\n{sample.stdout}")
        return sample

    return status


def compare(bench: Bench) -> None:
    steps, files = bench.size(50, 3), bench.size(10_000, 100)
    bench.declare("noop", f"nothing to do: {steps} steps over a source of {files:,} files", GIT)
    bench.declare("cold", "the same steps, cold: an empty store", NixChain.name)
    bench.declare("rerun", "the same steps, cold but for the source", NixChain.name)
    folder = project(bench, "project", files)
    chains: list[Chain] = [MlbChain(bench, folder, steps)]
    if bench.admits(NixChain.name, ROWS, lacking("nix")):
        chains.append(NixChain(bench, folder, steps))
    # Before any run, since mlb asks git which files it tracks.
    status = None if lacking("git") else git_status(folder)

    for chain in chains:
        chain.cold()
    if bench.wants("cold"):
        bench.race("cold", bench.turns, {chain.name: chain.cold for chain in chains})
    if bench.wants("rerun"):
        bench.race("rerun", bench.turns, {chain.name: chain.rerun for chain in chains})
    if bench.wants("noop"):
        contenders: dict[str, Callable[[], Sample]] = {MlbChain.name: chains[0].nothing}
        if bench.admits(GIT, ["noop"], lacking("git")) and status:
            contenders[GIT] = status
        race_idle(bench, "noop", contenders)

    if bench.admits(BuildKitChain.name, ROWS, BuildKitChain.missing(bench.docker_host)):
        buildkit = BuildKitChain(bench, folder, steps)
        bench.add("cold", buildkit.name, buildkit.cold())
        if bench.wants("rerun"):
            bench.add("rerun", buildkit.name, buildkit.rerun())
        chains.append(buildkit)
    if bench.wants("noop") and bench.peers == "all":
        bench.race("noop", bench.turns, {chain.name: chain.nothing for chain in chains[1:]})


SUITE = Suite("Trivial steps", compare, ROWS, 1)
