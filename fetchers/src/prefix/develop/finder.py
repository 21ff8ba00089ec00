"""Finds those modules of an editable project that its folder on sys.path does not give.

These are the modules that its build has made, and the packages that the build renames. mlb adds a
call of `install` at the end.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType


class LinkLoader(SourceFileLoader):
    """Loads a symlink so that tracebacks and breakpoints name the file behind it."""

    def get_code(self, fullname: str) -> "CodeType | None":
        return SourceFileLoader(fullname, os.path.realpath(self.path)).get_code(fullname)


def spec_of(
    name: str, file: str, folders: "list[str]", source: str, sha256: str
) -> "ModuleSpec | None":
    """If the build has made `file` from a `source` that has changed since, that is taken."""
    if not file:
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = folders
        return spec
    if source and os.path.exists(source):
        import hashlib

        with open(source, "rb") as text:
            file = file if hashlib.sha256(text.read()).hexdigest() == sha256 else source
    elif source:
        raise ModuleNotFoundError("No module named " + repr(name), name=name)
    if not os.path.exists(file):
        return None
    return spec_from_file_location(name, file, submodule_search_locations=folders or None)


class Finder:
    def __init__(self, modules: "dict[str, dict[str, object]]", linked: "list[str]") -> None:
        self.modules, self.linked = modules, linked

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        spec = spec_of(name, **self.modules[name]) if name in self.modules else None  # type: ignore[arg-type]
        if name.partition(".")[0] in self.linked:
            spec = spec or PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = LinkLoader(name, spec.loader.path)
        return spec


def install(modules: "dict[str, dict[str, object]]", linked: "list[str]") -> None:
    """`modules` has the arguments of `spec_of`. The packages in `linked` are made of symlinks."""
    sys.meta_path.insert(0, Finder(modules, linked))
