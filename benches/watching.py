"""What it costs to watch a step's use of the host, and to check that use again.

The peer is the same step with `cache = false`, whose use of the host matters to no result.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from bench import Bench, Suite
from chains import MlbChain
from checks import expect_steps
from compile_caches import generate
from harness import Failure, Sample
from payloads import zipped_wheel
from programs import require
from results import MLB
from steps import GIT, git_status, project, race_idle

UNWATCHED = "the step unwatched"
WHEEL = "numpy==2.1.3"
LEAST_PATHS = 1000

RECIPE = """
[params]
watched = true

[source.code]
path = "project"

[step.work]
workdir = "code"
cache = "${{ watched }}"
run = '''SCRIPT'''
"""
COMPILE = 'cmake -B /tmp/build -G Ninja; cmake --build /tmp/build; cp /tmp/build/program "$out"'
INSTALL = 'python3 -m venv "$out"; "$out/bin/pip" install --no-index *.whl'
SEARCH = """
find /usr/include /usr/share -type d ! -readable -prune -o -size +0 -print | wc -l > "$out/count"
"""


def race_cold(bench: Bench, row: str, script: str, fill: Callable[[Path], object]) -> None:
    if not bench.wants(row):
        return
    with bench.folder() as work:
        fill(work / "project")
        (work / "mlb.toml").write_text(RECIPE.replace("SCRIPT", script))

        def cold(watched: str) -> Sample:
            with bench.folder() as empty:
                call = ["realise", "work", "-p", f"watched={watched}"]
                return expect_steps(bench.mlb(work, empty / "store", *call), built=1)

        bench.race(row, bench.turns, {MLB: lambda: cold("true"), UNWATCHED: lambda: cold("false")})


def race_nothing(bench: Bench) -> None:
    steps = bench.size(50, 3)
    folder = project(bench, "chain", bench.size(10_000, 100))
    chain = MlbChain(bench, folder, steps)
    generate(folder / "native", 2)
    compile_step = f"""
[source.native]
path = "native"

[step.compile]
inputs = ["s{steps}"]
workdir = "native"
run = '{COMPILE}'
"""
    with (folder / "mlb.toml").open("a") as recipe:
        recipe.write(compile_step)
    status = git_status(folder)

    def mlb(*call: str) -> Sample:
        return bench.mlb(folder, chain.store, *call, "-p", "salt=1")

    mlb("realise")
    paths = len(mlb("explain", "--host").reply()["steps"][-1]["explanation"]["host"])
    if paths < LEAST_PATHS:
        raise Failure(f"the compile step used only {paths} paths of the host")
    bench.record.notes["noop"] = f"The compile step used {paths:,} paths of the host."
    race_idle(
        bench, "noop", {MLB: lambda: expect_steps(mlb("realise"), local=steps + 1), GIT: status}
    )


def fetch(bench: Bench) -> Path:
    return zipped_wheel(bench.work / "payloads", WHEEL)


def compare(bench: Bench) -> None:
    require("cmake", "ninja", "g++", "git")
    files = bench.size(200, 2)
    bench.declare("compile", f"a C++ project of {files} files, cold", UNWATCHED)
    bench.declare("venv", f"make a venv and install the wheel of {WHEEL}", UNWATCHED)
    bench.declare("find", "`find -size` over /usr/include and /usr/share", UNWATCHED)
    bench.declare("noop", "nothing to do: the trivial steps, and a compile step", GIT)
    race_cold(bench, "compile", COMPILE, lambda folder: generate(folder, files))
    race_cold(bench, "venv", INSTALL, lambda folder: shutil.copytree(fetch(bench), folder))
    race_cold(bench, "find", SEARCH, Path.mkdir)
    if bench.wants("noop"):
        race_nothing(bench)


SUITE = Suite("Watching the host", compare, ["compile", "venv", "find", "noop"], 2, fetch)
