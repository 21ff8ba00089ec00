#!/usr/bin/env python3
"""Runs mlb beside its peers on the same work, in turns, and prints Markdown tables.

Every timing ends with `sync`, and every pulled tree is compared with the original. Results add up
in WORK/results.json, where a contender's new samples of a row replace its old ones.
"""

import argparse
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import chart
import compile_caches
import develop
import environments
import extend
import host_changes
import images
import instructions
import large_file
import latency
import lazy
import link
import models
import remote_costs
import report
import scale
import slurm
import steps
import transfer
import watching
from bench import Bench, Suite, remove
from harness import REPOSITORY, Failure, run
from results import Record, Results

SUITES = {
    "torch": transfer.TORCH,
    "torch-2.7": transfer.TORCH_2_7,
    "tensorflow": transfer.TENSORFLOW,
    "wheels": transfer.WHEELS,
    "conda": transfer.CONDA,
    "link": link.SUITE,
    "latency": latency.SUITE,
    "steps": steps.SUITE,
    "watching": watching.SUITE,
    "host-changes": host_changes.SUITE,
    "install": environments.SCIENCE_SUITE,
    "install-cuda": environments.CUDA_SUITE,
    "install-conda": environments.CONDA_SUITE,
    "develop": develop.SUITE,
    "models": models.SUITE,
    "images": images.SUITE,
    "extend": extend.SUITE,
    "instructions": instructions.SUITE,
    "lazy": lazy.SUITE,
    "large-file": large_file.SUITE,
    "many-files": scale.FILES,
    "many-steps": scale.STEPS,
    "full-store": scale.RESULTS,
    "remote-costs": remote_costs.SUITE,
    "slurm": slurm.SUITE,
    "compile-caches": compile_caches.SUITE,
}


def parse_arguments() -> argparse.Namespace:
    listing = "".join(f"\n  {name:16}{','.join(suite.rows)}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites, and their rows:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all")
    add("--mlb", type=Path, metavar="PATH", help="the binary; default: build it")
    add("--work", type=Path, default=REPOSITORY / "target" / "bench", help="default: target/bench")
    add("--turns", type=int, metavar="N", help="default: 3, or 1 with --smoke")
    add("--smoke", action="store_true", help="tiny payloads, and results of their own")
    add("--rows", type=lambda text: text.split(","), metavar="A,B", help="only these rows")
    add(
        "--peers",
        choices=["all", "main", "none"],
        default="all",
        help="main: only the one that each row's target names",
    )
    add("--docker-host", metavar="unix://SOCKET", help="a daemon for BuildKit; images stay in it")
    add(
        "--real-results",
        type=int,
        default=2000,
        metavar="N",
        help="how many of the full store's results mlb builds (default: 2000)",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--fetch", action="store_true", help="only download what the suites need")
    mode.add_argument("--report", action="store_true", help="only print the saved results")
    add("--chart", type=Path, metavar="FILE", help="also draw the saved results as SVG")
    arguments = parser.parse_intermixed_args()

    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {min(unknown)}; there are {', '.join(SUITES)}")
    arguments.suites = [name for name in SUITES if name in (arguments.suites or SUITES)]
    if arguments.rows:
        known = {name: set(SUITES[name].rows) & set(arguments.rows) for name in arguments.suites}
        if unknown := set(arguments.rows).difference(*known.values()):
            parser.error(f"these suites have no row called {min(unknown)}; see --help")
        arguments.suites = [name for name, rows in known.items() if rows]
    if arguments.turns is None:
        arguments.turns = 1 if arguments.smoke else 3
    if min(arguments.turns, arguments.real_results) < 1:
        parser.error("--turns and --real-results must be 1 or more")
    if arguments.mlb and not (arguments.mlb.is_file() and os.access(arguments.mlb, os.X_OK)):
        parser.error(f"{arguments.mlb} is not a program")
    return arguments


def build_mlb() -> Path:
    if subprocess.call(["cargo", "build", "--release", "--quiet"], cwd=REPOSITORY):
        sys.exit("mlb did not build")
    return REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "mlb"


def describe(binary: Path, work: Path) -> str:
    digest = run(["sha256sum", binary])[:12]
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    filesystem = run(["df", "--output=fstype", work]).split()[-1]
    return f"binary {digest}, {cores}, {memory:.0f} GiB, {filesystem}, Linux {os.uname().release}"


def run_suite(bench: Bench, suite: Suite) -> None:
    free = shutil.disk_usage(bench.work).free / 1e9
    if not bench.smoke and free < suite.disk_gigabytes:
        raise Failure(f"it needs {suite.disk_gigabytes} GB of disk, and {free:.0f} GB are free")
    remove(bench.scratch)
    bench.scratch.mkdir()
    try:
        suite.run(bench)
    finally:
        remove(bench.scratch)


def run_suites(arguments: argparse.Namespace, work: Path, saved: Path) -> bool:
    """Returns whether all ran to their end. A missed target is a result, and no failure."""
    results = Results.load(saved)
    started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    binary = Path() if arguments.fetch else (arguments.mlb or build_mlb()).resolve()
    if not arguments.fetch:
        results.runs[started] = describe(binary, work)
    complete = True
    for name in arguments.suites:
        print(name, file=sys.stderr)
        suite = SUITES[name]
        record = results.suites.setdefault(name, Record(suite.title))
        record.title, record.failure = suite.title, "it was interrupted"
        bench = Bench(
            binary=binary,
            work=work,
            scratch=work / "mlb-bench-scratch",
            turns=arguments.turns,
            smoke=arguments.smoke,
            rows=arguments.rows,
            peers=arguments.peers,
            docker_host=arguments.docker_host,
            real_results=arguments.real_results,
            started=started,
            record=record,
        )
        try:
            if arguments.fetch:
                suite.fetch(bench)
            else:
                run_suite(bench, suite)
            record.failure = ""
        except (Failure, OSError) as failure:
            print(f"{name} failed: {failure}", file=sys.stderr)
            record.failure, complete = str(failure).splitlines()[0], False
        finally:
            if not arguments.fetch:
                results.save(saved)
    return complete


def main() -> None:
    arguments = parse_arguments()
    # So that servers are stopped and scratch is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    work: Path = arguments.work.resolve()
    saved = work / ("results-smoke.json" if arguments.smoke else "results.json")
    complete = True
    if not arguments.report:
        work.mkdir(parents=True, exist_ok=True)
        with (work / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                sys.exit(f"another run is using {work}")
            complete = run_suites(arguments, work, saved)
    if not arguments.fetch:
        results = Results.load(saved)
        print(report.markdown(results, arguments.suites, arguments.smoke))
        if arguments.chart:
            arguments.chart.write_text(chart.svg(results, arguments.suites, arguments.smoke))
    sys.exit(0 if complete else 1)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
