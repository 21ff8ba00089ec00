#!/usr/bin/env python3
"""Fails if the modules of any crate depend on each other in a circle.

At every level of a crate, the modules that lie side by side must have an order in which each uses
only those before it. A module depends on whatever its files, and those of its submodules, name by
a `crate::` or `super::` path. A name that a parent re-exports counts for the module that defines
it. Unit tests do not count. With `--order`, the order of each crate's top modules is printed.
"""

import graphlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

CRATES = ["store", "fetchers", "core", "cli"]
Module = tuple[str, ...]


def code_of(file: Path) -> str:
    """A file's text without comments and without its tests."""
    text = re.sub(r"#\[cfg\(test\)\]\s*mod \w+ \{.*", "", file.read_text(), flags=re.DOTALL)
    return re.sub(r"^\s*//.*", "", text, flags=re.MULTILINE)


def expand(tree: str) -> Iterator[list[str]]:
    """The paths in a `use` tree such as `a::{b, c::{d as e}}`. An alias comes last, after `as`."""
    head, brace, rest = tree.strip().partition("{")
    start = [part.strip() for part in head.split("::") if part.strip()]
    if not brace:
        yield start
        return
    depth, item = 0, ""
    for character in rest[:-1] + ",":
        depth += {"{": 1, "}": -1}.get(character, 0)
        if character != "," or depth > 0:
            item += character
        elif item.strip():
            yield from (start + path for path in expand(item))
            item = ""


class Crate:
    def __init__(self, folder: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in sorted(folder.rglob("*.rs")):
            parts = file.relative_to(folder).with_suffix("").parts
            self.code[parts[:-1] if parts[-1] in ("lib", "main", "mod") else parts] = code_of(file)
        for parent, code in list(self.code.items()):
            for name in re.findall(r"#\[cfg\(test\)\]\s*(?:pub\S* )?mod (\w+);", code):
                del self.code[(*parent, name)]
        self.imports = {module: dict(self.imports_of(module)) for module in self.code}

    def imports_of(self, module: Module) -> Iterator[tuple[str, list[str]]]:
        for tree in re.findall(r"\buse ([\w:{},*\s]+);", self.code[module]):
            for *start, last in filter(None, expand(tree)):
                name, _, alias = last.partition(" as ")
                path = start if name == "self" else [*start, name]
                yield alias or path[-1], path

    def definer(self, module: Module, path: list[str], seen: tuple[object, ...] = ()) -> Module:
        """The module that defines what a path names, when it is written in `module`."""
        for name in path:
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.code:
                module = (*module, name)
            elif name in self.imports.get(module, {}) and (module, name) not in seen:
                module = self.definer(module, self.imports[module][name], (*seen, (module, name)))
            elif name != "self":
                break
        return module

    def dependencies(self) -> dict[Module, dict[Module, str]]:
        """For each module, the siblings that it uses, each with an example."""
        graph: dict[Module, dict[Module, str]] = defaultdict(dict)
        for module, code in self.code.items():
            inline = [path.split("::") for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", code)]
            for path in [*self.imports[module].values(), *inline]:
                used = self.definer(module, path)
                for depth, (own, other) in enumerate(zip(module, used, strict=False), start=1):
                    if own != other:
                        example = f"{'/'.join(module)} uses {'::'.join(path)}"
                        graph[module[:depth]][used[:depth]] = example
                        break
        return graph


def main() -> None:
    cycles = 0
    for name in CRATES:
        graph = Crate(Path(__file__).resolve().parent.parent / name / "src").dependencies()
        while True:
            try:
                order = list(graphlib.TopologicalSorter(graph).static_order())
                break
            except graphlib.CycleError as error:
                cycles += 1
                circle = error.args[1][::-1]
                print(f"a cycle in {name}:")
                for user, used in itertools.pairwise(circle):
                    print(f"    {graph[user][used]}")
                del graph[circle[0]][circle[1]]
        if "--order" in sys.argv:
            print(f"{name}:", *(module[0] for module in order if len(module) == 1))
    sys.exit(1 if cycles else 0)


if __name__ == "__main__":
    main()
