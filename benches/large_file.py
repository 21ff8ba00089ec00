"""Takes in, pushes and pulls one very large file, for mlb's peak memory. It has one turn."""

import hashlib
import random
from pathlib import Path

from bench import Bench, Suite
from checks import output_of
from harness import Failure
from movers import Mlb
from results import MLB
from transfer import INTAKE, MOVES

ROWS = ["snapshot", "capture", "push", "pull"]
BLOCK = 1_000_000


def write_noise(path: Path, blocks: int) -> str:
    """It neither compresses nor repeats, so mlb has the most chunks and frames to keep."""
    noise, digest = random.Random(1), hashlib.sha256()
    with path.open("wb") as file:
        for _ in range(blocks):
            block = noise.randbytes(BLOCK)
            digest.update(block)
            file.write(block)
    return digest.hexdigest()


def expect_digest(path: Path, expected: str) -> None:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            digest.update(block)
    if digest.hexdigest() != expected:
        raise Failure(f"{path} differs from the original")


def carry(bench: Bench) -> None:
    for row in ROWS:
        bench.declare(row, (INTAKE | MOVES)[row])
    payload = bench.scratch / "payload"
    payload.mkdir()
    digest = write_noise(payload / "weights", bench.size(10_000, 10))
    mlb = Mlb(bench, bench.scratch / "mlb")
    if bench.wants("snapshot"):
        sample = mlb.snapshot(payload)
        expect_digest(output_of(sample) / "weights", digest)
        bench.add("snapshot", MLB, sample)
        mlb.drop_snapshot()
    if any(map(bench.wants, ["capture", "push", "pull"])):
        bench.add("capture", MLB, mlb.build(payload)[1])
    # Only its digest is kept, so that the disk never holds more than two copies.
    (payload / "weights").unlink()
    if bench.wants("push") or bench.wants("pull"):
        bench.add("push", MLB, mlb.push(payload))
    if bench.wants("pull"):
        sample, tree = mlb.pull(payload)
        expect_digest(tree / "weights", digest)
        bench.add("pull", MLB, sample)


SUITE = Suite("One file of 10 GB that does not compress", carry, ROWS, 22)
