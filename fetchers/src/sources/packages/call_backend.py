"""Calls one hook of the build backend (PEP 517) of the project in the working folder.

The arguments are the hook's short name, a folder for the answer, the backend's name, and the
project's folders that hold the backend.
"""

import functools
import importlib
import json
import os
import sys
import zipfile
from typing import Any


def metadata(backend: Any, folder: str) -> bytes:
    if hasattr(backend, "prepare_metadata_for_build_wheel"):
        name = backend.prepare_metadata_for_build_wheel(folder)
        with open(os.path.join(folder, name, "METADATA"), "rb") as file:
            return file.read()
    with zipfile.ZipFile(os.path.join(folder, backend.build_wheel(folder))) as wheel:
        names = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        return wheel.read(min(names, key=len))


def main() -> None:
    hook, folder, name, *paths = sys.argv[1:]
    sys.path[:1] = [os.path.abspath(path) for path in paths]
    module, _, attributes = name.partition(":")
    parts = filter(None, attributes.split("."))
    backend: Any = functools.reduce(getattr, parts, importlib.import_module(module))
    if hook == "wheel":
        backend.build_wheel(folder)
        return
    if hook == "requires":
        answer = json.dumps(getattr(backend, "get_requires_for_build_wheel", list)()).encode()
    else:
        answer = metadata(backend, folder)
    with open(os.path.join(folder, "answer"), "wb") as file:
        file.write(answer)


if __name__ == "__main__":
    main()
