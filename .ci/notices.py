#!/usr/bin/env python3
"""Prints the licences of the crates that go into the mlb binary, and of the C code inside them."""

import json
import re
import subprocess
from pathlib import Path

NAME = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense)", re.IGNORECASE)
# zstd may also be used under the GPL, and xz has scripts under it. mlb takes neither.
GPL = re.compile(r"\s*GNU (LESSER )?GENERAL PUBLIC LICENSE")
RULE = "=" * 79
INTRODUCTION = """\
mlb contains Rust's standard library, by the Rust Project Developers, under the
MIT licence or the Apache License 2.0, and the crates below. Each text follows
the crates that it belongs to."""


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], encoding="utf-8")


def texts_in(crate: Path) -> list[str]:
    files = (path for path in sorted(crate.rglob("*")) if NAME.match(path.name) and path.is_file())
    texts = (file.read_text("utf-8", "replace").strip() for file in files if file.suffix != ".rs")
    return [text for text in texts if not GPL.match(text)]


def main() -> None:
    tree = cargo("tree", "--package=mlb", "--edges=normal", "--prefix=none", "--format={p}")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    metadata = cargo("metadata", "--format-version=1", "--filter-platform=host-tuple")
    crates_by_text: dict[str, list[str]] = {}
    for crate in json.loads(metadata)["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked:
            authors = ", ".join(crate["authors"]) or "its contributors"
            stated = f"By {authors}. Its package names this licence, and holds no text of it."
            for text in texts_in(Path(crate["manifest_path"]).parent) or [stated]:
                title = f"{crate['name']} {crate['version']} ({crate['license']})"
                crates_by_text.setdefault(text, []).append(title)
    print(INTRODUCTION)
    for text, crates in crates_by_text.items():
        print("", RULE, *dict.fromkeys(crates), RULE, text, sep="\n")


if __name__ == "__main__":
    main()
