"""The ways to make an environment: mlb, uv and micromamba. Each has a cache of its own."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bench import Bench
from harness import Sample, measure, run
from package_index import Index

# A step's name is in its place, so two projects' environments are never the same output.
PYPI_RECIPE = """
name = "NAME"

[source.packages]
pypi = "list.txt"

[step.NAME-venv]
tools = ["python3"]
run = 'python3 -m venv --without-pip "$out"'

[step.NAME]
extends = "NAME-venv"
install = ["packages"]
"""
CONDA_RECIPE = """
name = "NAME"

[source.packages]
conda = "list.txt"

[step.NAME]
install = ["packages"]
"""


def disk_bytes(*folders: Path) -> int:
    """A file with several links counts once."""
    return int(run(["du", "--summarize", "--total", "--block-size=1", *folders]).split()[-2])


class Installer:
    def __init__(self, bench: Bench, folder: Path, index: Index) -> None:
        self.bench, self.folder, self.index = bench, folder, index
        self.cache = folder / "cache"
        self.env = {
            # All use this Python, and without a version manager's shim in between.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "UV_DEFAULT_INDEX": f"{index.url}/simple",
            "UV_NO_CONFIG": "1",
            "PIP_CONFIG_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        folder.mkdir()

    def write_list(self, project: str, lines: list[str]) -> Path:
        (self.folder / project).mkdir(exist_ok=True)
        path = self.folder / project / "list.txt"
        path.write_text("".join(f"{line}\n" for line in lines))
        return path

    def counting_downloads(self, work: Callable[[], Sample]) -> Sample:
        self.index.sent.clear()
        sample = work()
        return replace(sample, moved_bytes=sum(self.index.sent) or sample.moved_bytes or 0)


class Mlb(Installer):
    def call(self, project: str, *arguments: str | Path, store: Path | None = None) -> Sample:
        recipe, store = self.folder / project, store or self.cache
        sample = self.counting_downloads(
            lambda: self.bench.mlb(recipe, store, *arguments, env=self.env)
        )
        counts = [step["packages"] for step in sample.reply()["steps"] if step.get("packages")]
        return replace(sample, packages_built=sum(count["built"] for count in counts))

    def install(self, recipe: str, project: str, lines: list[str]) -> Sample:
        self.write_list(project, lines).with_name("mlb.toml").write_text(
            recipe.replace("NAME", project)
        )
        return self.call(project, "realise")


class Uv(Installer):
    def install(self, venv: str, lines: list[str], *flags: str) -> Sample:
        """Makes a new venv, at `self.folder / venv / ".venv"`."""
        wanted = self.write_list(venv, lines)
        script = 'uv venv --python "$0"; uv pip install "$@"'
        command = ["sh", "-ec", script, sys.executable, "--requirement", wanted.name, *flags]
        env = self.env | {"UV_CACHE_DIR": str(self.cache)}
        return self.counting_downloads(lambda: measure(command, env, wanted.parent))


class Micromamba(Installer):
    def install(self, prefix: str, lines: list[str], *flags: str) -> Sample:
        """Makes a new prefix, at `self.folder / prefix / "env"`."""
        wanted = self.write_list(prefix, lines)
        create = ["micromamba", "create", "--no-rc", "--yes", "--quiet", *flags]
        create += ["--root-prefix", str(self.cache), "--file", str(wanted)]
        create += ["--prefix", str(wanted.with_name("env"))]
        return self.counting_downloads(lambda: measure(create, self.env))
