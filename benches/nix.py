"""Calls Nix with a store of its own, and with none of the machine's settings or substituters."""

import os
from pathlib import Path

from harness import Sample, measure

# Builds see the host's programs, as mlb's steps do.
CONFIG = """
substituters =
builders =
build-users-group =
experimental-features = nix-command
sandbox = true
sandbox-fallback = false
sandbox-paths = /usr /bin /lib /lib64?
"""


def nix(store: Path, program: str, *arguments: str | Path) -> Sample:
    home = store / "home"
    home.mkdir(parents=True, exist_ok=True)
    env = {"PATH": os.environ["PATH"], "NIX_CONFIG": CONFIG}
    env |= dict.fromkeys(["HOME", "NIX_CONF_DIR", "TMPDIR"], str(home))
    return measure([program, "--store", store, *arguments], env)


def on_disk(store: Path, store_path: str) -> Path:
    return store / store_path.strip().lstrip("/")
