"""Rebuilds a C++ project on a fresh runner after a one-file edit, with ccache and with Bazel.

Each tool runs the same script under mlb, and by itself with its own cache in a shared folder.
Only that folder outlives a build. Times include uploads, and every program is run and checked.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench import Bench, Suite
from harness import REPOSITORY, Failure, measure, run
from programs import from_conda, lacking

# What lets Bazel build C++ without downloading.
OFFLINE_WORKSPACE = REPOSITORY / "fixtures" / "reference" / "wheel" / "native"

UNIT = """\
#include <algorithm>
#include <map>
#include <sstream>
#include <string>
#include <vector>

long unit_NUMBER() {
    std::map<std::string, std::vector<long>> groups;
    for (long i = 0; i < 100; ++i) {
        std::ostringstream name;
        name << (i + NUMBER) % 7;
        groups[name.str()].push_back(i * 37 % 100);
    }
    long count = 0;
    for (auto& [name, values] : groups) {
        std::stable_sort(values.begin(), values.end());
        count += std::unique(values.begin(), values.end()) - values.begin();
    }
    return count / 100 * WEIGHT;
}
"""

CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.21)
project(program CXX)
file(GLOB sources src/*.cc)
add_executable(program ${sources})
target_compile_options(program PRIVATE -std=c++17 -O2)
"""

BUILD = 'cc_binary(name = "program", srcs = glob(["src/*.cc"]), copts = ["-std=c++17", "-O2"])\n'

BAZELRC = (
    "common --noenable_bzlmod --experimental_repository_disable_download --repository_cache=\n"
)

RECIPE = """
[source.code]
path = "project"

[step.program]
workdir = "code"
tools = {tool.programs}
caches = ["{tool.name}"]
pass_env = ["JAVA_HOME"]
run = '''{tool.script}'''
"""


def ccache_counts(log: str) -> tuple[int, int]:
    stats = {name: int(count) for name, count in re.findall(r"^(\w+)\t(\d+)$", log, re.MULTILINE)}
    hits = stats["direct_cache_hit"] + stats["preprocessed_cache_hit"]
    return hits, hits + stats["cache_miss"]


def bazel_counts(log: str) -> tuple[int, int]:
    """Leaves out `internal` actions, such as making a symlink, which no cache ever holds."""
    summary = re.findall(r"^INFO: \d+ process(?:es)?: (.*)\.$", log, re.MULTILINE)[-1]
    counts = {kind: int(count) for count, kind in re.findall(r"(\d+) ([^,]+)", summary)}
    hits = sum(count for kind, count in counts.items() if kind.endswith("cache hit"))
    return hits, sum(counts.values()) - counts.get("internal", 0)


@dataclass
class Tool:
    name: str
    programs: list[str]
    script: str
    own_cache: str
    # From the log: the actions that came from the cache, and all actions.
    counts: Callable[[str], tuple[int, int]]


TOOLS = [
    Tool(
        "ccache",
        ["g++", "cmake", "ninja", "ccache"],
        """
        cmake -B "$HOME/build" -G Ninja -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
        cmake --build "$HOME/build" --parallel "$(nproc)"
        cp "$HOME/build/program" "$out"
        ccache --print-stats
        """,
        "`file:` remote storage",
        ccache_counts,
    ),
    Tool(
        "bazel",
        ["gcc", "g++", "bazel"],
        """
        bazel --batch --output_base="$HOME/build" build //:program 2>&1
        cp bazel-bin/program "$out"
        """,
        "`--disk_cache`",
        bazel_counts,
    ),
]


@dataclass
class Build:
    seconds: float
    log: str
    program: Path


def write_unit(project: Path, number: int, weight: int) -> None:
    """The program prints the sum of its units' weights."""
    text = UNIT.replace("NUMBER", str(number)).replace("WEIGHT", str(weight))
    (project / "src" / f"unit_{number}.cc").write_text(text)


def generate(project: Path, files: int) -> None:
    (project / "src").mkdir(parents=True)
    for number in range(files):
        write_unit(project, number, weight=1)
    declarations = "".join(f"long unit_{number}();\n" for number in range(files))
    total = " + ".join(f"unit_{number}()" for number in range(files))
    main = f'#include <cstdio>\n{declarations}int main() {{ std::printf("%ld", {total}); }}\n'
    (project / "src" / "main.cc").write_text(main)
    (project / "CMakeLists.txt").write_text(CMAKE_LISTS)
    (project / "BUILD").write_text(BUILD)
    (project / ".bazelrc").write_text(BAZELRC)
    shutil.copy(OFFLINE_WORKSPACE / "WORKSPACE", project)
    shutil.copytree(OFFLINE_WORKSPACE / "stubs", project / "stubs")


def build_with_mlb(bench: Bench, tool: Tool, work: Path, env: dict[str, str]) -> Build:
    (work / "mlb.toml").write_text(RECIPE.format(tool=tool))
    store = Path(tempfile.mkdtemp(dir=work))
    sample = bench.mlb(work, store, "realise", "--push", "--remote", work / "remote", env=env)
    step = sample.reply()["steps"][0]
    return Build(sample.seconds, Path(step["log"]).read_text(), Path(step["path"], "program"))


def build_alone(tool: Tool, work: Path, env: dict[str, str]) -> Build:
    """Every runner has the same paths, as in CI, since both tools would miss otherwise."""
    home = work / "home"
    if home.exists():
        home.rename(tempfile.mkdtemp(dir=work))
    shutil.copytree(work / "project", home / "project")
    (home / ".bazelrc").write_text(f"build --disk_cache={work / 'remote'}\n")
    variables = [f"{name}={value}" for name, value in env.items()]
    variables += [f"HOME={home}", f"out={home}", f"CCACHE_REMOTE_STORAGE=file:{work / 'remote'}"]
    shell = ["bash", "-euo", "pipefail", "-c", tool.script]
    sample = measure(["env", "-i", "-C", home / "project", *variables, *shell])
    return Build(sample.seconds, sample.stdout, home / "program")


def cold_and_warm(bench: Bench, tool: Tool, with_mlb: bool, env: dict[str, str]) -> list[str]:
    files = bench.size(200, 2)
    with bench.folder() as work:
        generate(work / "project", files)
        builds = []
        for weight in (1, 2):
            write_unit(work / "project", 0, weight)
            build = (
                build_with_mlb(bench, tool, work, env) if with_mlb else build_alone(tool, work, env)
            )
            if int(run([build.program])) != files - 1 + weight:
                raise Failure(f"{tool.name} built a program that prints the wrong sum")
            builds.append(build)
    cold, warm = builds
    hits, actions = tool.counts(warm.log)
    return [
        tool.name,
        "mlb" if with_mlb else tool.own_cache,
        f"{cold.seconds:.1f} s",
        f"{warm.seconds:.1f} s",
        f"{cold.seconds / warm.seconds:.1f}",
        f"{hits} of {actions} ({hits / actions:.1%})",
    ]


def provide_bazel(bench: Bench) -> dict[str, str]:
    lent = from_conda(bench.work, "bazel=7.7.1", "bazel").parent
    # Bazel takes its files for modified unless they are dated far ahead, which micromamba may undo.
    far_ahead = time.time() + 10 * 365 * 24 * 3600
    for file in (lent.parent / "share" / "bazel" / "install").rglob("*"):
        os.utime(file, (far_ahead, far_ahead), follow_symlinks=False)
    return {"PATH": f"{lent}:{os.environ['PATH']}", "JAVA_HOME": str(lent.parent / "lib" / "jvm")}


def compare(bench: Bench) -> None:
    head = ["tool", "cache", "cold", "after the edit", "times faster", "actions from the cache"]
    for tool in TOOLS:
        if not bench.wants(tool.name):
            continue
        bench.record.notes.pop(tool.name, None)
        if remedy := lacking(*(program for program in tool.programs if program != "bazel")):
            bench.record.notes[tool.name] = f"{tool.name} is **missing**: {remedy}"
            continue
        env = provide_bazel(bench) if tool.name == "bazel" else {"PATH": os.environ["PATH"]}
        ways = [True] if bench.peers == "none" else [True, False]
        lines = [cold_and_warm(bench, tool, with_mlb, env) for with_mlb in ways]
        bench.record.tables[tool.name] = [head, *lines]


SUITE = Suite(
    "A one-file edit on a fresh runner", compare, [tool.name for tool in TOOLS], 3, provide_bazel
)
