"""Runs a chain of trivial steps as jobs on a Slurm of two nodes, beside the same chain of bare jobs."""

import os
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import minio
from bench import Bench, Suite
from chains import MlbChain
from checks import expect_steps, output_of
from harness import REPOSITORY, Failure, Sample, measure, run, running
from payloads import write_text_files
from programs import from_conda, require
from results import MLB

CLUSTER = REPOSITORY / "fixtures" / "slurm" / "cluster"
BARE = "sbatch alone"
# Like mlb, it submits a job when the one before it has done its work.
BARE_CHAIN = """
for _ in $(seq "$1"); do
    sbatch --output=/dev/null --wrap "touch '$2'" > /dev/null
    until rm "$2" 2> /dev/null; do sleep 0.02; done
done
"""


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextmanager
def cluster(folder: Path) -> Iterator[dict[str, str]]:
    """Yields the variables that lead to it."""
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    run([CLUSTER, folder, "configure", free_port(), free_port(), free_port()])
    quiet = subprocess.DEVNULL
    with ExitStack() as daemons:
        for role in ["munge"], ["controller"], ["node", "n1"], ["node", "n2"]:
            daemons.enter_context(running([CLUSTER, folder, *role], None, None, quiet, quiet))
            time.sleep(1)
        states = ["sinfo", "--noheader", "--partition=usual", "--format=%D %t"]
        if run(states, {**os.environ, **env}) != "2 idle\n":
            raise Failure("Slurm did not start")
        yield env


def fetch(bench: Bench) -> Path:
    return from_conda(bench.work, "minio-server", "minio")


def compare(bench: Bench) -> None:
    if os.geteuid() != 0:
        raise Failure("it takes root to run Slurm")
    require("curl", "munge", "sbatch", "slurmctld", "slurmd")
    steps, project = bench.size(10, 2), bench.scratch / "project"
    bench.declare("chain", f"a chain of {steps} trivial jobs", BARE)
    write_text_files(project / "src", 10)
    chain = MlbChain(bench, project, steps)
    with (project / "mlb.toml").open("a") as recipe:
        recipe.write(f"[slurm]\nstore = '{bench.scratch}/%N'\n")
    with (
        minio.serve(fetch(bench), bench.scratch / "minio") as port,
        cluster(bench.scratch / "slurm") as env,
    ):

        def ours() -> Sample:
            chain.salt = uuid.uuid4().hex
            call = ["realise", "-p", f"salt={chain.salt}", "--executor", "slurm"]
            call += ["--remote", f"s3://{minio.BUCKET}"]
            sample = bench.mlb(project, chain.store, *call, env=env | minio.client_env(port))
            chain.expect(output_of(sample) / "f")
            requests = sum(step["job"]["requests"] for step in sample.reply()["steps"])
            bench.record.notes["requests"] = (
                f"The table counts the driver's requests. A job made {requests / steps:.1f} more."
            )
            return expect_steps(sample, built=steps)

        def bare() -> Sample:
            arguments = ["bare", str(steps), str(bench.scratch / "done")]
            return measure(["bash", "-ec", BARE_CHAIN, *arguments], {**os.environ, **env})

        contenders = {MLB: ours} | ({BARE: bare} if bench.admits(BARE, ["chain"], "") else {})
        bench.race("chain", bench.turns, contenders)


SUITE = Suite("Jobs on Slurm", compare, ["chain"], 1, fetch)
