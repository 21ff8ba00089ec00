"""Stands in for every build backend in the Python that uv resolves with.

uv runs a package's backend to learn its metadata, and would do so outside any sandbox. Here it gets
an answer that mlb has found out in one. Without an answer, the folder is noted for mlb, and uv fails.
"""

import hashlib
import importlib.machinery
import json
import os
import sys
from types import ModuleType
from typing import Any


def identify_project() -> str:
    """The working folder's path would not do, as uv may unpack an sdist to a new one each time."""
    digest = hashlib.sha256()
    for name in sorted(os.listdir()):
        digest.update(os.fsencode(name))
        if name in ("PKG-INFO", "pyproject.toml", "setup.cfg", "setup.py"):
            with open(name, "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()


class Backend(ModuleType):
    """Is each module that is imported from now on, and each object in such a module."""

    __path__: Any = ()

    def __getattr__(self, name: str) -> Any:
        return self

    def get_requires_for_build_wheel(self, *_: object) -> Any:
        return []

    def prepare_metadata_for_build_wheel(self, folder: str, *_: object) -> str:
        exchange, project = os.environ["MLB_METADATA"], identify_project()
        with open(os.path.join(exchange, "answers.json")) as answers:
            metadata = json.load(answers).get(project)
        if metadata is None:
            with open(os.path.join(exchange, "asked"), "a") as asked:
                asked.write(project + " " + os.getcwd() + "\0")
            sys.exit(1)
        os.mkdir(os.path.join(folder, "any.dist-info"))
        with open(os.path.join(folder, "any.dist-info", "METADATA"), "wb") as file:
            file.write(metadata.encode())
        return "any.dist-info"

    get_requires_for_build_editable = get_requires_for_build_wheel
    prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


class Importer:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec:
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Backend:
        return Backend(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


# uv examines the interpreter in isolated mode.
if not sys.flags.isolated:
    sys.meta_path.insert(0, Importer())
