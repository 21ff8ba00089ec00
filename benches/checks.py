"""Makes sure that the work which was timed was done."""

import os
import re
import stat
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from harness import Failure, Sample

BLOCK = 1 << 18
# What uv adds for itself.
OF_INSTALLERS = re.compile(r"(^|/)_virtualenv\.|\.dist-info/(REQUESTED|uv_\w+\.json)$")


def expect_steps(sample: Sample, **counts: int) -> Sample:
    """A hit where a build was meant, or the reverse, would time the wrong thing."""
    found = Counter(step["status"] for step in sample.reply()["steps"])
    if found != Counter(counts):
        raise Failure(f"expected the steps {counts}, and mlb reports {dict(found)}")
    return sample


def output_of(sample: Sample) -> Path:
    return Path(sample.reply()["steps"][-1]["path"])


def expect_installed(theirs: Path, ours: Path) -> int:
    """We must have each file that a peer installed, with its bytecode. Returns how many we have."""

    def files(top: Path) -> set[str]:
        found = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
        return {path.removeprefix(f"{top}/") for path in found}

    installed = files(ours)
    if lacking := [path for path in files(theirs) - installed if not OF_INSTALLERS.search(path)]:
        raise Failure(f"{ours} lacks {len(lacking)} files of {theirs}, such as {min(lacking)}")
    return len(installed)


def expect_same_tree(original: Path, copy: Path, added: Collection[str] = ()) -> None:
    """Compares names, kinds, link targets, execute bits and bytes."""
    names = set(os.listdir(original))
    if odd := (names | set(added)) ^ set(os.listdir(copy)):
        raise Failure(f"only one of {original} and {copy} has {min(odd)}")
    for name in names:
        left, right = original / name, copy / name
        mode, other = left.lstat().st_mode, right.lstat().st_mode
        same = stat.S_IFMT(mode) == stat.S_IFMT(other)
        if same and stat.S_ISDIR(mode):
            expect_same_tree(left, right)
        elif same and stat.S_ISLNK(mode):
            same = os.readlink(left) == os.readlink(right)
        elif same:
            same = not (mode ^ other) & stat.S_IXUSR and same_bytes(left, right)
        if not same:
            raise Failure(f"{right} differs from {left}")


def same_bytes(left: Path, right: Path) -> bool:
    with left.open("rb") as one, right.open("rb") as other:
        if left.suffix == ".pyc" and left.parent.name == "__pycache__":
            # mlb corrects the source's time in the header, as it gives the source a new one.
            if one.read(8) != other.read(8):
                return False
            one.seek(12)
            other.seek(12)
        while block := one.read(BLOCK):
            if block != other.read(BLOCK):
                return False
        return not other.read(1)
