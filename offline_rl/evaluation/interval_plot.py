"""Draws intervals on one axis as HTML, which fits a page of any width and keeps names as text."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from offline_rl.core.page import Html, tag
from offline_rl.evaluation.verdicts import BETTER, WORSE, Result

# An interval is cut off if it is this many times wider than the span of all narrower ones.
_TOO_WIDE = 4
_COLOURS = {BETTER: "#00795a", WORSE: "#c2410c", None: "#0072b2"}
_GREY = "#667085"
STYLE = """
.row{display:grid;grid-template-columns:2fr 3fr;gap:0 2em;overflow-wrap:anywhere;
border-top:1px solid #eee}.row>div:first-child{padding:.45em 0}
.track{position:relative;min-height:1.8em;margin:0 1.4em}.track span{position:absolute}
.bar,.dot,.cut{top:50%;transform:translateY(-50%)}.bar{height:.3em;opacity:.55}
.dot{width:.9em;height:.9em;margin-left:-.45em;border-radius:50%}
.cut{border:.45em solid transparent}.cut.low{right:100%}.cut.high{left:100%}
.grid{top:0;bottom:0;border-left:1px solid #eee}.grid.zero{border-left:1px dashed #333}
.tick{transform:translateX(-50%);font-size:.85em;white-space:nowrap;color:#555}
.axis{border:0}.axis>div:first-child{padding:0}.axis .track{border-top:1px solid #999}
.title{text-align:center;color:#555;font-size:.9em;grid-column:-2;padding-bottom:.8em}
.why{color:#555;padding:.45em 0;align-self:center}
@media(max-width:40em){.row{grid-template-columns:1fr}.row>div:first-child{padding-bottom:0}
.why{padding-top:0}}"""


class Row(NamedTuple):
    label: str
    words: Html
    # Its `value`, `low` and `high`, and its `verdict` if it has one.
    estimate: Result
    # Shown in the place of an estimate that was withheld.
    reason: str | None = None


class Axis:
    """The range that shows these estimates, and 0 if they are differences."""

    def __init__(self, estimates: Sequence[Result], are_differences: bool) -> None:
        self.are_differences = are_differences
        given = [each for each in estimates if each["value"] is not None]
        points = [0.0] if are_differences else []
        is_any_cut = False
        for each in sorted(given, key=lambda each: each["high"] - each["low"]):
            span = max(points) - min(points) if points else 0
            width = each["high"] - each["low"]
            if math.isinf(width):
                points.append(each["value"])
            elif 0 < _TOO_WIDE * span < width:
                is_any_cut = True
                # If it excludes 0, the axis still has to reach its value and its nearer end.
                if not each["low"] <= 0 <= each["high"] and are_differences:
                    points += [each["low" if each["low"] > 0 else "high"], each["value"]]
            else:
                points += [each["low"], each["high"]]
        low, high = min(points, default=0), max(points, default=0)
        margin = (0.5 if is_any_cut else 0.05) * (high - low) or 0.1 * abs(high) or 1
        self.low, self.high = low - margin, high + margin
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        self.ticks = [float(f"{tick:.10g}") + 0 for tick in ticks if self.low <= tick <= self.high]

    def percent(self, value: float) -> float:
        return round(min(100, max(0, 100 * (value - self.low) / (self.high - self.low))), 1)


def plot(rows: Sequence[Row], axis: Axis, title: str) -> Html:
    """The rows that have an estimate, then the axis, and then the others with their reasons."""
    drawn, withheld = [], []
    for row in rows:
        words = tag("div", tag("b", row.label), tag("div", row.words, class_="note"))
        if row.estimate["value"] is None:
            withheld.append(tag("div", words, tag("div", row.reason, class_="why"), class_="row"))
        else:
            track = tag("div", *_grid(axis), *_marks(row.estimate, axis), class_="track")
            drawn.append(tag("div", words, track, class_="row"))
    if drawn:
        ticks = tag("div", *(_tick(value, axis) for value in axis.ticks), class_="track")
        caption = tag("div", title, class_="title")
        drawn.append(tag("div", tag("div"), ticks, caption, class_="row axis"))
    return tag("div", *drawn, *withheld)


def colour(estimate: Result) -> str:
    return _COLOURS.get(estimate.get("verdict"), _GREY)


def _tick(value: float, axis: Axis) -> Html:
    text = f"{value:+,.10g}" if axis.are_differences and value else f"{value:,.10g}"
    return tag("span", text, class_="tick", style=f"left:{axis.percent(value)}%")


def _grid(axis: Axis) -> list[Html]:
    lines = []
    for value in axis.ticks:
        kind = "grid zero" if axis.are_differences and not value else "grid"
        lines.append(tag("span", class_=kind, style=f"left:{axis.percent(value)}%"))
    return lines


def _marks(estimate: Result, axis: Axis) -> list[Html]:
    """A bar with a dot, and an arrowhead at each end that runs off the axis."""
    start, middle, stop = (axis.percent(estimate[end]) for end in ("low", "value", "high"))
    paint = colour(estimate)
    bar = f"left:{start}%;width:{stop - start:.1f}%;background:{paint}"
    marks = [tag("span", class_="bar", style=bar)]
    if axis.low <= estimate["value"] <= axis.high:
        marks.append(tag("span", class_="dot", style=f"left:{middle}%;background:{paint}"))
    if estimate["low"] < axis.low:
        marks.append(tag("span", class_="cut low", style=f"border-right-color:{paint}"))
    if estimate["high"] > axis.high:
        marks.append(tag("span", class_="cut high", style=f"border-left-color:{paint}"))
    return marks
