"""Downloads models from the Hugging Face Hub, or from `HF_ENDPOINT`, beside the hub's own client."""

import filecmp
import os
import sys
from pathlib import Path

from bench import Bench, Suite, in_turn
from checks import output_of
from harness import Failure, measure, run
from results import MLB

HF = "hf download"
PATTERNS = ["*.json", "*.txt", "*.safetensors"]
ROWS = {
    "small": "sentence-transformers/all-MiniLM-L6-v2",
    "large": "facebook/bart-large-cnn",
}


def client(bench: Bench) -> Path:
    venv = bench.work / "hf"
    if not (venv / "bin" / "hf").exists():
        run([sys.executable, "-m", "venv", venv])
        run([venv / "bin" / "pip", "install", "huggingface_hub"])
    return venv / "bin" / "hf"


def fetch_cold(bench: Bench, row: str, folder: Path, turn: int) -> None:
    model, patterns = ROWS[row], PATTERNS[:1] if bench.smoke else PATTERNS
    recipe = f"[source.model]\nhuggingface = {model!r}\ninclude = {patterns}\n"
    (folder / "mlb.toml").write_text(recipe)
    ours, theirs = ({"HF_HUB_CACHE": str(folder / name)} for name in ("empty", "hub"))
    download = [str(client(bench)), "download", model, *(f"--include={it}" for it in patterns)]
    contenders = {
        MLB: lambda: bench.mlb(folder, folder / "store", "realise", "model", env=ours),
        HF: lambda: measure(download, os.environ | theirs),
    }
    samples = {name: contenders[name]() for name in in_turn(list(contenders), turn)}
    snapshot = next((folder / "hub").glob("*/snapshots/*"))
    for file in (path for path in snapshot.rglob("*") if path.is_file()):
        if not filecmp.cmp(file, output_of(samples[MLB]) / file.relative_to(snapshot), False):
            raise Failure(f"mlb has another {file.name} than {HF}")
    for name, sample in samples.items():
        bench.add(row, name, sample)


def compare(bench: Bench) -> None:
    for row, model in ROWS.items():
        bench.declare(row, f"{model}, cold", HF)
        for turn in range(bench.turns if bench.wants(row) else 0):
            with bench.folder() as folder:
                fetch_cold(bench, row, folder, turn)


SUITE = Suite("Models from the Hugging Face Hub", compare, list(ROWS), 5, client)
