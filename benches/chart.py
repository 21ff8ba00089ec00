"""Draws mlb's time against its peer's, row by row, as SVG."""

from html import escape

from report import duration
from results import MLB, Results, Row
from targets import time_limit

WIDTH, LINE = 1040, 20
LEFT, BAR = 400, 300
# Longer bars are cut, so that one bad loss does not flatten the rest.
LONGEST = 2.5
# It has a background of its own, as a page's theme need not be the system's.
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.head { font-weight: 600 } .ground { fill: #fff }
.faster { fill: #2f81d6 } .slower { fill: #d9730d }
.even { stroke: #8c959f } .target { stroke: #1f2328; stroke-width: 2 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .ground { fill: #0d1117 } .target { stroke: #e6edf3 }
}
"""


def position(ratio: float) -> float:
    return round(LEFT + BAR * min(ratio, LONGEST) / LONGEST, 1)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y + 14}" {attributes}>{escape(words.replace("`", ""))}</text>'


def mark(ratio: float, top: float, height: float, kind: str) -> str:
    return f'<path class="{kind}" d="M{position(ratio)} {top}v{height}"/>'


def bar(y: int, row: Row, ratio: float, limit: float | None) -> list[str]:
    kind, length = "faster" if ratio <= 1 else "slower", round(position(ratio) - LEFT, 1)
    ours, theirs = (duration(row.series[name].seconds) for name in (MLB, row.peer))
    parts = [
        text(24, y, row.title),
        f'<rect class="{kind}" x="{LEFT}" y="{y + 4}" width="{length}" height="12"/>',
        mark(1, y, LINE, "even"),
        text(LEFT + BAR + 44, y, f"{ratio:.2f}{row.caveat()}", 'class="head" text-anchor="end"'),
        text(LEFT + BAR + 54, y, f"{ours} / {theirs}, {row.peer}"),
    ]
    if ratio > LONGEST:
        parts.append(f'<path class="ground" d="M{LEFT + BAR - 16} {y + 17}l5 -14h4l-5 14z"/>')
    if limit:
        parts.append(mark(limit, y + 2, LINE - 4, "target"))
    return parts


def svg(results: Results, suites: list[str], smoke: bool) -> str:
    title = "mlb's time divided by its peer's: shorter is faster" + " (smoke run)" * smoke
    parts = [text(12, 8, title, 'class="head"')]
    parts += [mark(1, 10, 16, "even"), text(position(1) + 6, 8, "as fast as the peer")]
    parts += [mark(2.2, 10, 16, "target"), text(position(2.2) + 6, 8, "target")]
    y = 8 + LINE
    for suite in suites:
        if not (record := results.suites.get(suite)):
            continue
        # mlb beside itself at another size is no race.
        rows = [
            (name, row, ratio)
            for name, row in record.rows.items()
            if (ratio := row.ratio()) and not row.peer.startswith(MLB)
        ]
        if rows:
            parts.append(text(12, y + 8, record.title, 'class="head"'))
            y += 8 + LINE
        for name, row, ratio in rows:
            parts += bar(y, row, ratio, time_limit(suite, name))
            y += LINE
    size = f'width="{WIDTH}" height="{y + 10}"'
    view = f'viewBox="0 0 {WIDTH} {y + 10}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {view} role="img">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        f'<rect class="ground" {size} rx="6"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])
