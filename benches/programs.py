"""The programs that the suites need, and how to get them."""

import shutil
from pathlib import Path

from harness import Failure, run

DEBIAN_PACKAGES = {
    "busybox": "busybox-static",
    "docker": "docker.io",
    "ninja": "ninja-build",
    "nix": "nix-bin",
    "sbatch": "slurm-client",
}


def lacking(*programs: str) -> str:
    """How to install those that are not on PATH; empty if all are."""
    absent = [program for program in programs if not shutil.which(program)]
    if loose := {"micromamba", "uv"}.intersection(absent):
        return f"put `{min(loose)}` on PATH"
    packages = " ".join(DEBIAN_PACKAGES.get(program, program) for program in absent)
    return f"`apt install {packages}`" if absent else ""


def require(*programs: str) -> None:
    if remedy := lacking(*programs):
        raise Failure(f"a program is missing: {remedy}")


def create_conda_env(prefix: Path, specs: list[str]) -> None:
    """Copies, since hard links into the package cache would tie two payloads together."""
    require("micromamba")
    create = ["micromamba", "create", "--quiet", "--yes", "--always-copy", "--prefix"]
    run([*create, prefix, "--override-channels", "--channel", "conda-forge", *specs])


def from_conda(work: Path, spec: str, program: str) -> Path:
    """Returns a link in a folder of its own, so that the prefix's other programs stay off PATH."""
    # Resolved, since a step sees a tool's prefix only at its real path.
    prefix = (work / spec.replace("=", "-")).resolve()
    link = prefix / "lent" / program
    if not link.exists():
        create_conda_env(prefix, [spec])
        link.parent.mkdir()
        link.symlink_to(prefix / "bin" / program)
    return link
