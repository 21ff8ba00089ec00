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


class Finder:
    def __init__(self, modules: "dict[str, list[str]]", linked: "list[str]") -> None:
        self.modules, self.linked = modules, linked

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        file, *folders = self.modules.get(name, [""])
        is_linked = name.partition(".")[0] in self.linked
        if file and os.path.exists(file):
            spec = spec_from_file_location(name, file, submodule_search_locations=folders or None)
        elif folders and not file:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = folders
        else:
            spec = PathFinder.find_spec(name, path) if is_linked else None
        if is_linked and spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = LinkLoader(name, spec.loader.path)
        return spec


def install(modules: "dict[str, list[str]]", linked: "list[str]") -> None:
    """`modules` has each name's file, or "", and for a package then its folders.

    The packages in `linked` are made of symlinks to their sources.
    """
    sys.meta_path.insert(0, Finder(modules, linked))
