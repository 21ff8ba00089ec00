"""What was measured, as it is kept in JSON."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness import Sample

MLB = "mlb"
OTHER_RUN = "†"


@dataclass
class Series:
    """One contender's samples of one row, all from one run."""

    run: str
    samples: list[Sample] = field(default_factory=list)
    # How to get a contender that could not run.
    missing: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(sample.seconds for sample in self.samples)

    @property
    def processor_seconds(self) -> float | None:
        times = [sample.processor_seconds for sample in self.samples if sample.processor_seconds]
        return statistics.median(times) if times else None

    def most(self, quantity: str) -> float | None:
        values: list[float | None] = [getattr(sample, quantity) for sample in self.samples]
        return max((value for value in values if value is not None), default=None)


@dataclass
class Row:
    title: str
    # The contender that mlb's time is divided by; empty if there is none.
    peer: str
    series: dict[str, Series] = field(default_factory=dict)

    def measured(self, contender: str) -> Series | None:
        series = self.series.get(contender)
        return series if series and series.samples else None

    def ratio(self, peer: str = "") -> float | None:
        ours, theirs = self.measured(MLB), self.measured(peer or self.peer)
        return ours.seconds / theirs.seconds if ours and theirs else None

    def caveat(self, peer: str = "") -> str:
        """Marks a ratio whose two sides were not measured in one run."""
        ours, theirs = self.measured(MLB), self.measured(peer or self.peer)
        return OTHER_RUN if ours and theirs and ours.run != theirs.run else ""


@dataclass
class Record:
    """Of one suite."""

    title: str
    rows: dict[str, Row] = field(default_factory=dict)
    # For figures that are no race. The first line of each is its head.
    tables: dict[str, list[list[str]]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    failure: str = ""


@dataclass
class Results:
    # When each run began, and its binary and machine.
    runs: dict[str, str] = field(default_factory=dict)
    suites: dict[str, Record] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Results":
        if not path.exists():
            return Results()
        results = Results(**json.loads(path.read_text()))
        suites: dict[str, Any] = results.suites
        results.suites = {name: Record(**record) for name, record in suites.items()}
        for record in results.suites.values():
            rows: dict[str, Any] = record.rows
            record.rows = {name: parse_row(**row) for name, row in rows.items()}
        return results

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.replace(path)


def parse_row(title: str, peer: str, series: dict[str, Any]) -> Row:
    row = Row(title, peer)
    for name, saved in series.items():
        samples = [Sample(**sample) for sample in saved["samples"]]
        row.series[name] = Series(saved["run"], samples, saved["missing"])
    return row
