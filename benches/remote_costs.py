#!/usr/bin/env python3
"""Counts what mlb asks of a remote: requests, and the bytes that a late version costs.

The counts are the same on every kind of remote, so a folder stands for all.
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

from harness import WORK, Command, build_mlb, measure, megabytes, print_head, print_row

RECIPE = """
[params]
payload = ""
version = ""

[step.tree]
host_paths = ["${{ payload }}"]
env = { PAYLOAD = "${{ payload }}", VERSION = "${{ version }}" }
run = 'cp -R "$PAYLOAD"/. "$out"'

[step.s0]
run = 'echo building; date +%N > $out/f'
"""
LINK = """
[step.s{0}]
inputs = ["s{1}"]
run = 'echo building; date +%N > $out/f'
"""
STEPS = 50
OTHER_RESULTS = 100_000


class Bed:
    def __init__(self, binary: Path, work: Path) -> None:
        self.binary = binary
        self.work = work
        links = "".join(LINK.format(step, step - 1) for step in range(1, STEPS))
        (work / "mlb.toml").write_text(RECIPE + links)

    def mlb(self, store: str, remote: str, *arguments: str) -> dict[str, int]:
        places: Command = ["--store", self.work / store, "--remote", self.work / remote]
        reply = measure([self.binary, *arguments, "-f", self.work, "--json", *places]).reply()
        transfer: dict[str, int] = reply["transfer"]
        return transfer

    def drop(self, *folders: str) -> None:
        for folder in folders:
            shutil.rmtree(self.work / folder)


def write_files(folder: Path, names: list[int], size: int, noise: random.Random) -> None:
    """The bytes do not compress, which takes the most requests for each gigabyte."""
    for name in names:
        path = folder / str(name % 100) / str(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(noise.randbytes(size))


def crowd(remote: Path, noise: random.Random) -> None:
    """Other results, as objects under their names: only `gc`, `verify` and `stats` open them."""
    for _ in range(OTHER_RESULTS):
        name = noise.randbytes(32).hex()
        path = remote / "v1" / "results" / name[:2] / f"{name}.any"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def count_requests(bed: Bed, remote: str, payload: Path) -> dict[str, int]:
    tree, chain = ["tree", "-p", f"payload={payload}"], f"s{STEPS - 1}"
    runs = {
        "cold push of 1 GB in 20,000 files": ("builder", ["realise", *tree, "--push"]),
        "cold pull of it": ("puller", ["realise", *tree, "--no-build"]),
        f"cold push of {STEPS} small results": ("builder", ["realise", chain, "--push"]),
        "cold pull of them": ("puller", ["cache", "pull", chain]),
        "warm run of them in an empty store": ("runner", ["realise", chain, "--no-download"]),
        "warm run in their own store, with `--push`": ("builder", ["realise", chain, "--push"]),
    }
    counts = {
        work: bed.mlb(store, remote, *call)["requests"] for work, (store, call) in runs.items()
    }
    bed.drop("builder", "puller", "runner", remote)
    return counts


def versions(bed: Bed, noise: random.Random) -> None:
    files, size, payload = 1000, 100_000, bed.work / "versions"
    write_files(payload, list(range(files)), size, noise)
    print_head("version", "a cold pull reads", "a fresh push writes", "ratio", "pushed so far")
    pushed = 0
    for version in range(1, 101):
        write_files(payload, noise.sample(range(files), files // 50), size, noise)
        call = ["realise", "tree", "-p", f"payload={payload}", "-p", f"version={version}"]
        pushed += bed.mlb("builder", "nightly", *call, "--push")["bytes_up"]
        if version in (10, 25, 50, 100):
            read = bed.mlb("puller", "nightly", *call, "--no-build")["bytes_down"]
            fresh = bed.mlb("builder", "fresh", *call, "--push")["bytes_up"]
            sizes = megabytes(read), megabytes(fresh)
            print_row(version, *sizes, f"{read / fresh:.2f}", megabytes(pushed))
            bed.drop("puller", "fresh")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK)
    work: Path = parser.parse_args().work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    noise = random.Random(1)
    with tempfile.TemporaryDirectory(dir=work) as folder:
        bed = Bed(build_mlb(), Path(folder))
        payload = bed.work / "payload"
        write_files(payload, list(range(20_000)), 50_000, noise)
        crowd(bed.work / "crowded", noise)
        empty, crowded = (count_requests(bed, remote, payload) for remote in ("empty", "crowded"))
        print_head("work", "requests", f"beside {OTHER_RESULTS:,} other results")
        for name, count in empty.items():
            print_row(name, count, crowded[name])
        versions(bed, noise)


if __name__ == "__main__":
    main()
