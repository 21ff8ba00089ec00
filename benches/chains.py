"""One chain of trivial steps over a source, written for mlb, Nix and BuildKit.

Each step sees the source, and adds a line to the file of the step before it.
"""

import os
import shutil
import uuid
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from bench import Bench, remove
from checks import expect_steps, output_of
from harness import Failure, Sample, measure, run
from nix import nix, on_disk
from programs import lacking
from results import MLB

RECIPE = """
[params]
salt = {}

[source.code]
path = "src"

[step.s1]
inputs = ["code"]
env = { SALT = "${{ salt }}" }
run = 'test -d /mlb/code/0; echo "$SALT" > "$out/f"'
"""
RECIPE_LINK = """
[step.s{0}]
inputs = ["code", "s{1}"]
run = 'test -d /mlb/code/0; echo "$(< /mlb/s{1}/f)" {0} > "$out/f"'
"""

EXPRESSION = """
{ salt, steps }:
let
  code = ./src;
  line = number: if number == 1 then salt else "$(< ${step (number - 1)}) ${toString number}";
  step = number: derivation {
    name = "s${toString number}";
    system = builtins.currentSystem;
    builder = "/bin/bash";
    args = [ "-euc" "test -d ${code}/0; echo ${line number} > $out" ];
  };
in step steps
"""

DOCKERFILE = """\
FROM scratch
COPY busybox /bin/sh
COPY src /code
ARG SALT
RUN test -d /code/0 && echo "$SALT" > /f
"""
DOCKERFILE_LINK = 'RUN test -d /code/0 && read -r line < /f && echo "$line" {0} > /f\n'


class Chain(ABC):
    name: str

    def __init__(self, bench: Bench, project: Path, steps: int) -> None:
        self.bench = bench
        self.project = project
        self.steps = steps
        self.store = bench.scratch / f"store-{uuid.uuid4().hex}"
        self.salt = ""

    @abstractmethod
    def realise(self, fresh: bool) -> Sample:
        """`fresh` says whether every step must run, or none."""

    def nothing(self) -> Sample:
        return self.realise(fresh=False)

    def rerun(self) -> Sample:
        self.salt = uuid.uuid4().hex
        return self.realise(fresh=True)

    def cold(self) -> Sample:
        remove(self.store)
        return self.rerun()

    def expect(self, file: Path) -> None:
        if file.read_text().split() != [self.salt, *map(str, range(2, self.steps + 1))]:
            raise Failure(f"{self.name} left the wrong text in {file}")


class MlbChain(Chain):
    name = MLB

    def __init__(self, bench: Bench, project: Path, steps: int) -> None:
        super().__init__(bench, project, steps)
        links = (RECIPE_LINK.format(step, step - 1) for step in range(2, steps + 1))
        (project / "mlb.toml").write_text(RECIPE + "".join(links))

    def realise(self, fresh: bool) -> Sample:
        sample = self.bench.mlb(self.project, self.store, "realise", "-p", f"salt={self.salt}")
        self.expect(output_of(sample) / "f")
        return expect_steps(sample, **{"built" if fresh else "local": self.steps})


class NixChain(Chain):
    name = "Nix"

    def __init__(self, bench: Bench, project: Path, steps: int) -> None:
        super().__init__(bench, project, steps)
        (project / "default.nix").write_text(EXPRESSION)

    def realise(self, fresh: bool) -> Sample:
        values = ["--argstr", "salt", self.salt, "--arg", "steps", str(self.steps)]
        sample = nix(self.store, "nix-build", "--no-out-link", *values, self.project)
        self.expect(on_disk(self.store, sample.stdout))
        return sample


class BuildKitChain(Chain):
    """Never prunes the daemon, which may hold the user's own builds."""

    name = "BuildKit"
    image = ""

    @staticmethod
    def missing(host: str | None) -> str:
        if not host:
            return (
                "start a Docker daemon (`apt install docker.io`), and name it with `--docker-host`"
            )
        if remedy := lacking("docker", "busybox"):
            return remedy
        try:
            run(["timeout", "20", "docker", "--host", host, "version"])
        except Failure:
            return "start the daemon that `--docker-host` names, which does not answer"
        return ""

    def cold(self) -> Sample:
        """A context that the daemon has not seen, and no cache, stand for an empty store."""
        remove(self.store)
        self.store = self.store.with_name(f"context-{uuid.uuid4().hex}")
        shutil.copytree(self.project / "src", self.store / "src")
        shutil.copy(shutil.which("busybox") or "busybox", self.store / "busybox")
        links = (DOCKERFILE_LINK.format(step) for step in range(2, self.steps + 1))
        (self.store / "Dockerfile").write_text(DOCKERFILE + "".join(links))
        self.salt = uuid.uuid4().hex
        return self.build("--no-cache")

    def realise(self, fresh: bool) -> Sample:
        before = self.image
        sample = self.build()
        if (self.image != before) != fresh:
            raise Failure("BuildKit ran the wrong steps")
        return sample

    def build(self, *options: str) -> Sample:
        command = ["docker", "--host", self.bench.docker_host or "", "build", "--quiet", *options]
        command += ["--network", "none", "--build-arg", f"SALT={self.salt}", str(self.store)]
        sample = measure(command, {**os.environ, "DOCKER_BUILDKIT": "1"})
        self.image = sample.stdout
        return replace(sample, peak_bytes=None, processor_seconds=None)
