"""What mlb aims for, and whether the results meet it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import latency
import link
import scale
from results import MLB, Record, Row

PEAK_MEGABYTES = 400


@dataclass
class Target:
    suite: str
    row: str
    # Formats a figure, and says what it is a figure of. `{}` in the latter is the row's peer.
    unit: str
    of: str
    limit: float
    figure: Callable[[Row], float | None]
    at_least: bool = False


@dataclass
class Verdict:
    work: str
    target: str
    measured: str
    # None if it was not measured.
    met: bool | None


def megabytes_moved(row: Row, contender: str = MLB) -> float | None:
    series = row.measured(contender)
    moved = series.most("moved_bytes") if series else None
    return None if moved is None else moved / 1e6


def seconds(row: Row) -> float | None:
    return series.seconds if (series := row.measured(MLB)) else None


def size_ratio(row: Row) -> float | None:
    ours, theirs = megabytes_moved(row), megabytes_moved(row, row.peer)
    return ours / theirs if ours and theirs else None


def link_share(row: Row) -> float | None:
    series = row.measured(MLB)
    if not series:
        return None
    # The fewest bytes, so that a request that was repeated earns nothing.
    return link.share(min(sample.moved_bytes or 0 for sample in series.samples), series.seconds)


def time(suite: str, row: str, limit: float) -> Target:
    return Target(suite, row, "{:.2f} x", "the time of {}", limit, Row.ratio)


def most(quantity: str) -> Callable[[Row], float | None]:
    return lambda row: series.most(quantity) if (series := row.measured(MLB)) else None


def for_installing(suite: str) -> list[Target]:
    return [
        time(suite, "cold", 1),
        Target(suite, "remote", "{:.2f} x", "the size of {}", 1.15, size_ratio),
        time(suite, "runner", 1),
        Target(suite, "second", "{:.1f} MB", "downloaded", 0, megabytes_moved),
        Target(suite, "second", "{:.1%}", "more disk", 0.02, most("disk_growth")),
        time(suite, "pin", 1),
        Target(suite, "pin", "{:.0f}", "package built", 1, most("packages_built")),
        time(suite, "pin-numpy", 1),
    ]


TARGETS = [
    time("torch", "snapshot", 1),
    time("torch", "capture", 1),
    time("torch", "push", 0.8),
    Target("torch", "push", "{:.2f} x", "the size of {}", 1.02, size_ratio),
    time("torch", "pull", 0.65),
    time("torch", "push-next", 0.4),
    Target("torch", "push-next", "{:.1f} MB", "moved", 30, megabytes_moved),
    time("torch", "pull-next", 0.5),
    Target("torch", "pull-next", "{:.1f} MB", "moved", 30, megabytes_moved),
    Target("link", "pull", "{:.1%}", "of the link", 0.85, link_share, at_least=True),
    *(Target("latency", row, "{:.1f} s", "in all", 10, seconds) for row in latency.ROOTS),
    time("steps", "noop", 1.25),
    time("steps", "cold", 0.7),
    time("steps", "rerun", 0.7),
    time("watching", "compile", 1.05),
    time("watching", "venv", 1.1),
    time("watching", "noop", 1.25),
    *for_installing("install"),
    *for_installing("install-cuda"),
    time("install-conda", "second", 1),
    time("develop", "noop", 1.5),
    *(time("models", row, 1) for row in ("small", "large")),
    Target("images", "one-file", "{:.4f} MB", "sent", 0.01, megabytes_moved),
    time("images", "edit", 1),
    time("images", "edit-large", 1),
    Target("images", "unchanged", "{:.2f} s", "in all", 0.2, seconds),
    Target("images", "runner", "{:.3f} MB", "moved: records, and no content", 0.1, megabytes_moved),
    time("extend", "chain", 0.25),
    time("extend", "chain-large", 1),
    *(time("instructions", row, 1) for row in ("root", "root-layers", "user", "user-layers")),
    *(time("lazy", row, 0.25) for row in ("first", "recorded")),
    *(
        Target("lazy", row, "{:.1%}", "of the bytes of {}", 0.2, size_ratio)
        for row in ("first", "recorded")
    ),
    time("lazy", "local", 1.05),
    *(time("many-files", row, 10) for row in scale.FILES.rows),
    *(time("many-steps", row, 10) for row in scale.STEPS.rows),
    *(time("full-store", row, 1.5) for row in scale.RESULTS.rows),
]


def time_limit(suite: str, row: str) -> float | None:
    matches = (t for t in TARGETS if (t.suite, t.row, t.figure) == (suite, row, Row.ratio))
    return next((target.limit for target in matches), None)


def verdicts(suite: str, record: Record) -> Iterator[Verdict]:
    for target in TARGETS:
        if target.suite != suite or not (row := record.rows.get(target.row)):
            continue
        bound = "at least" if target.at_least else "at most"
        aim = f"{bound} {target.unit.format(target.limit)} {target.of.format(row.peer)}"
        if (figure := target.figure(row)) is None:
            yield Verdict(row.title, aim, "-", None)
        else:
            met = figure >= target.limit if target.at_least else figure <= target.limit
            caveat = row.caveat() if target.figure is Row.ratio else ""
            yield Verdict(row.title, aim, target.unit.format(figure) + caveat, met)
    peaks = {
        name: (series.most("peak_bytes") or 0) / 1e6
        for name, row in record.rows.items()
        if (series := row.measured(MLB))
    }
    if peaks:
        worst = max(peaks, key=peaks.__getitem__)
        aim, shown = f"at most {PEAK_MEGABYTES} MB", f"{peaks[worst]:.1f} MB (`{worst}`)"
        yield Verdict("peak memory", aim, shown, peaks[worst] <= PEAK_MEGABYTES)
