"""Small plots, each a picture of its own, so that they wrap to any width of screen."""

import collections
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from offline_rl.core import page
from offline_rl.core.page import Html
from offline_rl.core.specs import Array
from offline_rl.core.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABEL_BARS = 10
_LABEL_LENGTH = 20


def histogram(title: str, values: Array, counted: str) -> Html:
    def draw(axes: "Axes") -> None:
        finite = values[np.isfinite(values)].astype(np.float64)
        bin_per_integer = _are_few_integers(finite)
        bins = np.arange(finite.min() - 0.5, finite.max() + 1).tolist() if bin_per_integer else 30
        axes.hist(finite, bins, rwidth=0.9)
        axes.locator_params("y", integer=True)
        axes.locator_params("x", integer=bin_per_integer, nbins=5)
        axes.ticklabel_format(useOffset=False)
        axes.set_ylabel(counted)

    return _plot(title, draw)


def label_counts(name: str, counts: collections.Counter[Any]) -> Html:
    commonest = dict(counts.most_common(_LABEL_BARS))

    def draw(axes: "Axes") -> None:
        axes.barh(range(len(commonest)), list(commonest.values()))
        axes.set_yticks(range(len(commonest)), map(_short, commonest), parse_math=False)
        axes.invert_yaxis()
        axes.locator_params("x", integer=True, nbins=4)
        axes.set_xlabel("steps")

    is_all = len(commonest) == len(counts)
    return _plot(name if is_all else f"{name}, the {_LABEL_BARS} commonest", draw)


def means(title: str, centres: Array, values: Array, margins: Array) -> Html:
    def draw(axes: "Axes") -> None:
        axes.errorbar(centres, values, margins, fmt="o-", markersize=4)
        axes.locator_params("x", nbins=5)
        axes.set_ylabel("mean reward")

    return _plot(title, draw)


def over_time(title: str, series: Mapping[str, Array]) -> Html:
    """Plots each `[T]` series against the step. A series of labels gets them as its y ticks."""

    def draw(axes: "Axes") -> None:
        for values in series.values():
            if values.dtype.kind == "O":
                names, values = np.unique(values.astype(str), return_inverse=True)
                shown = range(0, len(names), -(-len(names) // _LABEL_BARS))
                axes.set_yticks(shown, [_short(names[each]) for each in shown], parse_math=False)
            style = "default" if values.dtype.kind == "f" else "steps-post"
            axes.plot(values.astype(float), drawstyle=style, marker="." * (len(values) < 30))
        # The same box in each plot, so that their steps line up.
        axes.set_position((0.13, 0.21, 0.65, 0.66))
        if len(series) > 1:
            # Under the title `obs/arm`, the legend shows `obs.arm_0` as `0`.
            labels = [
                printable(name).removeprefix(f"{title.replace('/', '.')}_")[:12] for name in series
            ]
            legend = axes.legend(
                axes.lines, labels, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1)
            )
            for text in legend.get_texts():
                text.set_parse_math(False)
        axes.locator_params("x", integer=True, nbins=5)
        axes.set_xlabel("step")

    return _plot(title, draw, (4.6, 2.1))


def _plot(
    title: str, draw: Callable[["Axes"], None], size: tuple[float, float] = (3.3, 2.4)
) -> Html:
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot()
    draw(axes)
    axes.set_title(printable(title)[: 2 * _LABEL_LENGTH], parse_math=False, fontsize=10)
    return page.figure(figure, title, dpi=140)


def _short(label: object) -> str:
    return printable(label)[:_LABEL_LENGTH]


def _are_few_integers(values: Array) -> bool:
    if len(values) == 0 or (values % 1).any():
        return False
    return bool(np.ptp(values) < 30 and np.abs(values).max() < 2**40)
