"""Writes results as Markdown."""

import statistics
from collections.abc import Iterable, Iterator

from results import MLB, OTHER_RUN, Record, Results, Row, Series
from targets import verdicts

HEAD = ["work", "by", "median", "range", "turns", "of it, `sync`", "mlb / this"]
HEAD += ["processor", "moved", "requests", "peak memory"]


def megabytes(count: float | None) -> str:
    if not count:
        return "-"
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.{int(seconds < 0.1)}f} ms"


def peak(series: Series) -> str:
    worst = max(series.samples, key=lambda sample: sample.peak_bytes or 0)
    sign = "≤ " if worst.peak_bytes and worst.peak_is_bound else ""
    return sign + megabytes(worst.peak_bytes)


def table(head: list[str], lines: Iterable[list[str]]) -> str:
    text = [f"| {' | '.join(cells)} |" for cells in (head, *lines)]
    text.insert(1, "|---" * len(head) + "|")
    return "\n".join(text)


def row_lines(row: Row) -> Iterator[list[str]]:
    ours = row.measured(MLB)
    names = sorted(row.series, key=lambda name: (name != MLB, name != row.peer, name.lower()))
    for place, name in enumerate(names):
        series, title = row.series[name], "" if place else row.title
        if series.missing:
            yield [title, name, f"**missing**: {series.missing}"] + [""] * (len(HEAD) - 3)
            continue
        times = [sample.seconds for sample in series.samples]
        ratio = "-"
        if ours and name != MLB:
            ratio = f"{row.ratio(name):.2f}" + row.caveat(name)
        yield [
            title,
            name,
            duration(series.seconds),
            f"{duration(min(times))} to {duration(max(times))}" if len(times) > 1 else "-",
            str(len(times)),
            duration(statistics.median(sample.sync_seconds for sample in series.samples)),
            ratio,
            duration(series.processor_seconds) if series.processor_seconds else "-",
            megabytes(series.most("moved_bytes")),
            str(series.most("requests") or "-"),
            peak(series),
        ]


def section(name: str, record: Record) -> Iterator[str]:
    yield f"## {record.title} (`{name}`)"
    if record.failure:
        yield f"**Failed**, so these figures may be partial or old: {record.failure}"
    if lines := [line for row in record.rows.values() for line in row_lines(row)]:
        yield (text := table(HEAD, lines))
        if OTHER_RUN in text:
            yield f"{OTHER_RUN} From another run than mlb's figure, so not measured in turns."
    for head, *lines in record.tables.values():
        yield table(head, lines)
    yield from record.notes.values()


def markdown(results: Results, suites: list[str], smoke: bool) -> str:
    records = {name: results.suites[name] for name in suites if name in results.suites}
    parts = ["**A smoke run: tiny stand-ins, whose figures mean nothing.**"] if smoke else []
    for name, record in records.items():
        parts += section(name, record)
    words = {True: "met", False: "**missed**", None: "not measured"}
    lines = [
        [f"`{name}`", verdict.work, verdict.target, verdict.measured, words[verdict.met]]
        for name, record in records.items()
        for verdict in verdicts(name, record)
    ]
    if lines:
        parts += ["## Targets", table(["suite", "work", "target", "measured", "verdict"], lines)]
    rows = [row for record in records.values() for row in record.rows.values()]
    if runs := sorted({series.run for row in rows for series in row.series.values()}):
        parts += ["## Runs", "\n".join(f"- {run}: {results.runs[run]}" for run in runs)]
    if absent := [f"`{name}`" for name in suites if name not in records]:
        parts.append(f"Not run: {', '.join(absent)}.")
    return "\n\n".join(parts)
