#!/usr/bin/env python3
"""Rebuilds a C++ project on a fresh runner after a one-file edit, with ccache and with Bazel.

Each tool runs the same script under mlb, and by itself with its own cache in a shared folder.
Only that folder outlives a build. Times include uploads, and every program is run and checked.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import REPOSITORY, WORK, Command, build_mlb, measure, print_head, print_row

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


def build_with_mlb(binary: Path, tool: Tool, work: Path) -> Build:
    (work / "mlb.toml").write_text(RECIPE.format(tool=tool))
    store = tempfile.mkdtemp(dir=work)
    options: Command = ["-f", work, "--store", store, "--remote", work / "remote"]
    sample = measure([binary, "realise", "--push", "--json", *options])
    step = sample.reply()["steps"][0]
    return Build(sample.seconds, Path(step["log"]).read_text(), Path(step["path"], "program"))


def build_alone(tool: Tool, work: Path) -> Build:
    """Every runner has the same paths, as in CI, since both tools would miss otherwise."""
    home = work / "home"
    if home.exists():
        home.rename(tempfile.mkdtemp(dir=work))
    shutil.copytree(work / "project", home / "project")
    (home / ".bazelrc").write_text(f"build --disk_cache={work / 'remote'}\n")
    variables = [f"{name}={os.environ[name]}" for name in ("PATH", "JAVA_HOME")]
    variables += [f"HOME={home}", f"out={home}", f"CCACHE_REMOTE_STORAGE=file:{work / 'remote'}"]
    shell = ["bash", "-euo", "pipefail", "-c", tool.script]
    sample = measure(["env", "-i", "-C", home / "project", *variables, *shell])
    return Build(sample.seconds, sample.stdout, home / "program")


def compare(binary: Path, tool: Tool, files: int, parent: Path) -> None:
    for with_mlb in (True, False):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            work = Path(folder)
            generate(work / "project", files)
            builds = []
            for weight in (1, 2):
                write_unit(work / "project", 0, weight)
                build = build_with_mlb(binary, tool, work) if with_mlb else build_alone(tool, work)
                if int(subprocess.check_output([build.program])) != files - 1 + weight:
                    sys.exit(f"{tool.name} built a program that prints the wrong sum")
                builds.append(build)
        cold, warm = builds
        hits, actions = tool.counts(warm.log)
        print_row(
            tool.name,
            "mlb" if with_mlb else tool.own_cache,
            f"{cold.seconds:.1f} s",
            f"{warm.seconds:.1f} s",
            f"{cold.seconds / warm.seconds:.1f}",
            f"{hits} of {actions} ({hits / actions:.1%})",
        )


def provide_bazel(work: Path) -> None:
    """Only Bazel goes on PATH, so that the prefix's other programs stay off it."""
    prefix = work / "bazel-7.7.1"
    link = prefix / "lent" / "bazel"
    if not link.exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", prefix, "bazel=7.7.1"], check=True, stdout=sys.stderr)
        link.parent.mkdir()
        link.symlink_to(prefix / "bin" / "bazel")
    os.environ["PATH"] = f"{link.parent}:{os.environ['PATH']}"
    os.environ["JAVA_HOME"] = str(prefix / "lib" / "jvm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlb", type=Path, metavar="PATH", help="default: build it")
    parser.add_argument("--files", type=int, default=200, metavar="N")
    parser.add_argument("--only", choices=[tool.name for tool in TOOLS])
    parser.add_argument("--work", type=Path, default=WORK)
    arguments = parser.parse_args()
    if arguments.files < 1:
        parser.error("--files must be 1 or more")
    for program in ("g++", "cmake", "ninja", "ccache", "micromamba"):
        if not shutil.which(program):
            sys.exit(f"the benchmark needs {program}; install it")

    binary: Path = arguments.mlb or build_mlb()
    work: Path = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    provide_bazel(work)
    print_head("tool", "cache", "cold", "after the edit", "times faster", "actions from the cache")
    for tool in TOOLS:
        if arguments.only in (None, tool.name):
            compare(binary, tool, arguments.files, work)


if __name__ == "__main__":
    main()
