"""Keeps a `.venv` in step with a project and its `uv.lock`, beside `uv sync`.

The packages come from the user's own index and channel, before anything is timed.
"""

import os
import sys
from functools import partial
from pathlib import Path

from bench import Bench, Suite, remove
from environments import DATA_SCIENCE, TINY
from harness import Failure, Sample, measure, run
from programs import require
from results import MLB

UV = "uv sync"
ROWS = {
    "noop": "nothing to do",
    "edit": "run again after a Python edit, which needs no run",
    "new": "a new `.venv`, with all packages cached",
}
PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "app"
version = "1.0"
requires-python = ">=3.{minor},<3.{next_minor}"
dependencies = {dependencies}
"""


def write_project(folder: Path, dependencies: list[str]) -> None:
    minor = sys.version_info.minor
    (folder / "src" / "app").mkdir(parents=True)
    text = PYPROJECT.format(minor=minor, next_minor=minor + 1, dependencies=dependencies)
    (folder / "pyproject.toml").write_text(text)
    for name in ["__init__", *(f"module_{number}" for number in range(200))]:
        (folder / "src" / "app" / f"{name}.py").write_text(f"NAME = {name!r}\n")


def compare(bench: Bench) -> None:
    require("uv")
    for row, title in ROWS.items():
        bench.declare(row, title, UV)
    folders = {MLB: bench.scratch / "mlb", UV: bench.scratch / "uv"}
    env = os.environ | {"UV_CACHE_DIR": str(bench.scratch / "cache"), "UV_PYTHON": sys.executable}
    indexes = {name: value for name, value in env.items() if name.startswith(("PIP_", "UV_"))}
    for folder in folders.values():
        write_project(folder, (TINY if bench.smoke else DATA_SCIENCE).wanted.split())
        run(["uv", "lock"], env, folder)
    run([bench.binary, "init", folders[MLB]])

    def sync(name: str, row: str) -> Sample:
        folder, mark = folders[name], os.urandom(8).hex()
        if row == "new":
            remove(folder / ".venv")
        if row == "edit":
            (folder / "src" / "app" / "__init__.py").write_text(f"NAME = {mark!r}\n")
        if name == UV:
            sample = measure(["uv", "sync"], env, folder)
        else:
            sample = bench.mlb(folder, bench.scratch / "store", "develop", env=indexes)
        seen = run([folder / ".venv/bin/python", "-Bc", "import app, idna; print(app.NAME)"])
        if row == "edit" and seen.strip() != mark:
            raise Failure(f"the environment of {name} does not see an edit")
        return sample

    for name in folders:
        sync(name, "new")
    for row in filter(bench.wants, ROWS):
        turns = bench.turns * (10 if row == "noop" else 1)
        bench.race(row, turns, {name: partial(sync, name, row) for name in folders})


SUITE = Suite("A `.venv` with 42 data-science packages", compare, list(ROWS), 5)
