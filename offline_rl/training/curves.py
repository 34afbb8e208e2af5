"""The learning curves of a run, as one picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path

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
    logged = {name for record in records for name in record}
    panels = {title: lines for title, lines in _PANELS.items() if logged & set(lines)}
    figure = Figure(figsize=(3.4 * len(panels), 2.9), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False, sharex=True)[0]
    for axes, (title, lines) in zip(row, panels.items(), strict=True):
        for name in (name for name in lines if name in logged):
            points = sorted((record["step"], record[name]) for record in records if name in record)
            axes.plot(
                *zip(*points, strict=True),
                marker="." if len(points) < 40 else "",
                label=lines[name],
            )
        for record in (r for r in records if "return_std" in r and "return_mean" in lines):
            axes.errorbar(
                record["step"], record["return_mean"], record["return_std"], color="C0", alpha=0.4
            )
        axes.set(title=title, xlabel="updates", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        if len(logged & set(lines)) > 1:
            axes.legend()
    row[-1].set_ylim(0, 1.1 * row[-1].dataLim.y1)
    figure.savefig(file, dpi=100)
