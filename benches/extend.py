"""Adds one file to the torch tree with a step that `extends` it, ten times in a chain."""

from functools import partial
from pathlib import Path

from bench import Bench, Suite, remove
from checks import expect_same_tree, expect_steps, output_of
from harness import Sample, measure
from movers import RECIPE, Mlb
from results import MLB
from transfer import version

CP = "cp -al"
LINK = """
[step.e{number}]
extends = "{base}"
env = {{ SALT = "${{{{ salt }}}}" }}
run = 'echo "$SALT" > "$out/added-{number}"'
"""
LENGTH = 10
CHAINS_PER_TURN = 2


class Extender(Mlb):
    """Extends the tree that `build` made."""

    def __init__(self, bench: Bench, folder: Path) -> None:
        super().__init__(bench, folder)
        bases = ["tree", *(f"e{number}" for number in range(1, LENGTH))]
        links = (LINK.format(number=number, base=base) for number, base in enumerate(bases, 1))
        recipe = RECIPE.replace("[params]", '[params]\nsalt = ""\n') + "".join(links)
        (folder / "mlb.toml").write_text(recipe)

    def extend(self, payload: Path, number: int, salt: int) -> Sample:
        sample = self.call(self.builder, payload, "realise", f"e{number}", "-p", f"salt={salt}")
        return expect_steps(sample, built=1, local=number)


def compare(bench: Bench) -> None:
    payload = version(bench, "torch", 0)
    bench.declare("first", "a trivial step that extends the tree", CP)
    bench.declare("tenth", "the tenth such step in a chain", CP)
    mlb = Extender(bench, bench.scratch / "mlb")
    mlb.build(payload)
    # A copy, as links to the store's own files would make mlb hash them again.
    source = bench.scratch / "tree"
    if with_peer := bench.admits(CP, ["first", "tenth"], ""):
        measure(["cp", "-a", payload, source])

    def link_tree() -> Sample:
        sample = measure(["cp", "-al", source, bench.scratch / "linked"])
        remove(bench.scratch / "linked")
        return sample

    length = LENGTH if bench.wants("tenth") else 1
    for salt in range(bench.turns * CHAINS_PER_TURN):
        for number in range(1, length + 1):
            sample = mlb.extend(payload, number, salt)
            if row := {1: "first", LENGTH: "tenth"}.get(number):
                bench.add(row, MLB, sample)
                if with_peer:
                    bench.add(row, CP, link_tree())
    added = [f"added-{number}" for number in range(1, length + 1)]
    expect_same_tree(payload, output_of(sample), added)


SUITE = Suite(
    "Extending the torch tree",
    compare,
    ["first", "tenth"],
    5,
    partial(version, name="torch", number=0),
)
