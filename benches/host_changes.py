"""Builds real packages with native code, installs Debian packages, and counts what still hits.

The packages go into overlays in a mount namespace, so the machine is not changed. That takes root.
"""

import json
import os
import sys
import tarfile
from pathlib import Path

from bench import Bench, Suite
from harness import Failure, run
from payloads import kept
from programs import require

PROJECTS = [
    "markupsafe==3.0.2",
    "simplejson==3.19.3",
    "ujson==5.10.0",
    "psutil==6.1.1",
    "bitarray==3.0.0",
    "regex==2024.11.6",
    "greenlet==3.1.1",
    "wrapt==1.17.0",
    "lz4==4.3.3",
    "pycosat==0.6.6",
]
UNRELATED = [
    *("libargon2-dev", "libconfig-dev", "libev-dev", "libfftw3-dev", "libgsl-dev"),
    *("libjansson-dev", "libmnl-dev", "libpcap-dev", "libpopt-dev", "libsodium-dev"),
    *("libuv1-dev", "libzmq3-dev", "cowsay", "figlet", "htop", "ncdu", "nmap", "pv"),
    *("tree", "whois"),
]
# The unkind case: the system's Python lists the folder that this goes into.
FOR_PYTHON = ["python3-sortedcollections"]

IN_OVERLAYS = """
for top in usr etc var; do
    mkdir -p "$0/$top" "$0/work-$top"
    mount -t overlay overlay -o "lowerdir=/$top,upperdir=$0/$top,workdir=$0/work-$top" "/$top"
done
exec "$@"
"""


def sdist(bench: Bench, requirement: str) -> Path:
    name = requirement.partition("==")[0]
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", name]
    folder = bench.work / "payloads" / f"{requirement.replace('==', '-')}-sdist"
    return next(kept(folder, lambda draft: run([*pip, "-d", draft, requirement])).iterdir())


def fetch(bench: Bench) -> list[Path]:
    return [sdist(bench, requirement) for requirement in PROJECTS[: bench.size(10, 1)]]


def in_overlays(bench: Bench, *command: str | Path, cwd: Path | None = None) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith("MLB_")}
    env |= {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "DEBIAN_FRONTEND": "noninteractive",
        "MLB_STORE": str(bench.scratch / "store"),
        "XDG_CONFIG_HOME": str(bench.scratch / "no-config"),
    }
    mount = ["unshare", "--mount", "sh", "-ec", IN_OVERLAYS, str(bench.scratch / "overlays")]
    return run([*mount, *command], env, cwd)


def install(bench: Bench, packages: list[str]) -> int:
    """Returns how many packages are new, with those that these need."""

    def installed() -> set[str]:
        listed = in_overlays(bench, "dpkg-query", "-W", "-f", "${db:Status-Status} ${Package}\n")
        return {line.split()[1] for line in listed.splitlines() if line.startswith("installed")}

    before = installed()
    if present := before.intersection(packages):
        raise Failure(f"{min(present)} is installed already")
    in_overlays(bench, "apt-get", "install", "--yes", "--no-install-recommends", *packages)
    return len(installed() - before)


def verdict(bench: Bench, project: Path) -> str:
    reply = in_overlays(bench, bench.binary, "realise", "--dry-run", "--json", cwd=project)
    missed = [step for step in json.loads(reply)["steps"] if step["status"] == "missing"]
    return f"`{missed[0]['name']}`: {missed[0]['reason']}" if missed else "hit"


def tabulate(bench: Bench) -> None:
    require("apt-get", "unshare", "gcc", "g++")
    if os.geteuid() != 0:
        raise Failure("it takes root to install packages")
    for archive in fetch(bench):
        with tarfile.open(archive) as files:
            files.extractall(bench.scratch / "projects")
    projects = sorted((bench.scratch / "projects").iterdir())
    for project in projects:
        in_overlays(bench, bench.binary, "init", "--host-tools", cwd=project)
        in_overlays(bench, bench.binary, "realise", cwd=project)
    table = [["project"], *([project.name] for project in projects)]
    for title, packages in (f"{len(UNRELATED)} unrelated", UNRELATED), (FOR_PYTHON[0], FOR_PYTHON):
        table[0].append(f"after {title} ({install(bench, packages)} with their dependencies)")
        for line, project in zip(table[1:], projects, strict=True):
            line.append(verdict(bench, project))
    bench.record.tables["hits"] = table


SUITE = Suite("Hits after the host has changed", tabulate, ["hits"], 3, fetch)
