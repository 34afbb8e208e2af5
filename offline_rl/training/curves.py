"""The learning curves of a run, as one picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# A panel's title, and its lines' labels by metric.
_PANELS = {
    "Return, with its spread": {"return_mean": "mean of the episodes"},
    "Loss": {"loss": "training loss", "val_nll": "held-out NLL"},
    "Held-out accuracy": {"val_accuracy": "accuracy"},
    "Held-out squared error": {"val_mse": "error"},
    "Samples per second": {"samples_per_s": "samples"},
}


def draw(records: Sequence[Mapping[str, float]], file: Path) -> None:
    """Saves a picture with a panel for each group of metrics that `records` holds."""
    logged = {name for record in records for name in record}
    panels = {title: labels for title, labels in _PANELS.items() if logged & set(labels)}
    figure = Figure(figsize=(3.4 * len(panels), 2.9), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False, sharex=True)[0]
    for axes, (title, labels) in zip(row, panels.items(), strict=True):
        metrics = [name for name in labels if name in logged]
        for metric in metrics:
            _draw_line(axes, records, metric, labels[metric])
        if "return_mean" in labels:
            _draw_return_spread(axes, records)
        axes.set(title=title, xlabel="updates", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        if len(metrics) > 1:
            axes.legend()
    # The last panel is the throughput, whose axis starts at 0.
    row[-1].set_ylim(0, 1.1 * row[-1].dataLim.y1)
    figure.savefig(file, dpi=100)


def _draw_line(axes: Axes, records: Sequence[Mapping[str, float]], metric: str, label: str) -> None:
    points = sorted((record["step"], record[metric]) for record in records if metric in record)
    steps, values = zip(*points, strict=True)
    axes.plot(steps, values, marker="." if len(points) < 40 else "", label=label)


def _draw_return_spread(axes: Axes, records: Sequence[Mapping[str, float]]) -> None:
    for record in records:
        if "return_std" in record:
            axes.errorbar(
                record["step"], record["return_mean"], record["return_std"], color="C0", alpha=0.4
            )
