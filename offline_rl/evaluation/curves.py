"""Learning curves: a panel for each metric, with a line for each run."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Records = Sequence[Mapping[str, float]]
TITLES = {
    "return_mean": "Return, with its spread",
    "success_rate": "Share of successes",
    "online_return": "Return while exploring",
    "loss": "Training loss",
    "val_nll": "Held-out negative log-likelihood",
    "val_accuracy": "Held-out accuracy",
    "val_mse": "Held-out squared error",
    "samples_per_s": "Samples per second",
}
# The Okabe-Ito palette, whose colours people who are colour-blind can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MOST_MARKED = 40


def colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def logged_metrics(runs: Iterable[Records]) -> list[str]:
    logged = {name for records in runs for record in records for name in record}
    return [metric for metric in TITLES if metric in logged]


def figure(runs: Sequence[Records], metrics: Sequence[str]) -> Figure:
    drawn = Figure(figsize=(3.4 * len(metrics), 2.7), layout="constrained")
    panels = drawn.subplots(1, len(metrics), squeeze=False, sharex=True)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for run, records in enumerate(runs):
            _draw_line(axes, records, metric, run)
        axes.set_title(TITLES[metric], fontsize=11)
        axes.set(xlabel="updates", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        if metric == "samples_per_s":
            axes.set_ylim(0, 1.1 * axes.dataLim.y1)
    return drawn


def save(records: Records, file: Path) -> None:
    figure([records], logged_metrics([records])).savefig(file, dpi=100)


def _draw_line(axes: Axes, records: Records, metric: str, run: int) -> None:
    own = sorted((each for each in records if metric in each), key=lambda each: each["step"])
    steps, values = [each["step"] for each in own], [each[metric] for each in own]
    marker = "." if len(own) < _MOST_MARKED else ""
    # The first run is drawn over the others.
    axes.plot(steps, values, marker=marker, color=colour(run), zorder=3 + 1 / (1 + run))
    if metric == "return_mean":
        spreads = [each.get("return_std", 0) for each in own]
        axes.errorbar(steps, values, spreads, fmt="none", color=colour(run), alpha=0.4)
