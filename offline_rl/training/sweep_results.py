"""What a sweep ends in: a row for each combination and task, and a table and a plot of those."""

import io
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from offline_rl.core import serialization
from offline_rl.core.addresses import without_secrets
from offline_rl.core.terminal import Lines, aligned, lines
from offline_rl.evaluation import across_tasks

Row = dict[str, Any]
# What a trial gives back: its last metrics, or the message of its failure.
Outcome = dict[str, float] | str
_STATISTICS = {"median": "Median", "iqm": "Interquartile mean"}


class Reference(NamedTuple):
    """A task's reference returns. Normalising maps `low` to 0 and `high` to 1."""

    low: float | None = None
    high: float | None = None
    # The return of the logged episodes.
    logged: float | None = None

    def normalized(self, value: float | None) -> float | None:
        if value is None or self.low is None or self.high is None:
            return None
        return (value - self.low) / (self.high - self.low)


def row(
    point: Mapping[str, Any], task: str, outcomes: Mapping[str, Outcome], reference: Reference
) -> Row:
    """Sums up one combination on one task. `outcomes` are by run, in the order of the seeds."""
    by_run = [each if isinstance(each, dict) else {} for each in outcomes.values()]
    names = dict.fromkeys(itertools.chain(*by_run))
    # A return that is not finite never counts, as in a single run.
    values = {name: [_if_finite(each.get(name)) for each in by_run] for name in names}
    values["normalized"] = list(map(reference.normalized, values.get("return_mean", [])))
    metrics = {}
    for name, by_seed in values.items():
        if known := [each for each in by_seed if each is not None]:
            std = statistics.stdev(known) if len(known) > 1 else None
            metrics[name] = {"mean": statistics.fmean(known), "std": std, "values": by_seed}
    return {
        "settings": serialization.as_json(point, "The grid"),
        "task": task or None,
        "runs": list(outcomes),
        "errors": {run: each for run, each in outcomes.items() if isinstance(each, str)},
        "metrics": metrics,
        "reference": reference._asdict(),
    }


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def with_summary(rows: Sequence[Row]) -> list[Row]:
    """Adds `across_tasks` to one combination's rows, if two or more have normalised returns."""
    scores = [seeds for each in rows if (seeds := _known(each, "normalized"))]
    summary = across_tasks.summary(scores) | {"tasks": len(scores)} if len(scores) > 1 else None
    return [each | {"across_tasks": summary} for each in rows]


def _known(row: Row, metric: str) -> list[float]:
    return [each for each in row["metrics"].get(metric, {}).get("values", []) if each is not None]


def as_saved(row: Row) -> Row:
    settings = {
        name: without_secrets(value) if isinstance(value, str) else value
        for name, value in row["settings"].items()
    }
    errors = {without_secrets(run): message for run, message in row["errors"].items()}
    runs = list(map(without_secrets, row["runs"]))
    return row | {"settings": settings, "runs": runs, "errors": errors}


def table(rows: Sequence[Row]) -> Lines:
    """The returns and the held-out fit, as mean ± standard deviation over the seeds."""
    names = dict.fromkeys(name for row in rows for name in row["metrics"])
    shown = [name for name in ("return_mean", "normalized") if name in names]
    shown += sorted(name for name in names if name.startswith("val_"))
    cells = [_cells(row, shown or ["loss"]) for row in rows]
    columns = [name for name in cells[0] if any(each[name] != "-" for each in cells)]
    text: list[str] = [aligned([columns, *([each[name] for name in columns] for each in cells)])]
    for label, summary in _summaries(rows).items():
        text.append(f"Normalised over {summary['tasks']} tasks{label and ', with '}{label}:")
        for name, title in _STATISTICS.items():
            value, low, high = (summary[name][each] for each in ("value", "low", "high"))
            interval = "" if low is None else f" (95%: {low:.3g} to {high:.3g})"
            text.append(f"  {title} {value:.3g}{interval}")
    return lines(text)


def _cells(row: Row, metrics: Sequence[str]) -> dict[str, str]:
    seeds = len(row["runs"]) - len(row["errors"])
    returns = row["metrics"].get("return_mean", {}).get("values", [None])
    return {
        **{name: str(value) for name, value in row["settings"].items()},
        "task": row["task"] or "-",
        "seeds": f"{seeds} of {len(row['runs'])}" if row["errors"] else str(seeds),
        "each seed": " ".join(map(_number, returns)),
        "data's own": _number(row["reference"]["logged"]),
        **{name: _mean_and_spread(row["metrics"].get(name)) for name in metrics},
    }


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _mean_and_spread(metric: Mapping[str, float] | None) -> str:
    if metric is None:
        return "-"
    mean, std = _number(metric["mean"]), metric["std"]
    if std is None:
        return mean
    return f"{mean} ± {std:.0f}" if std >= 100 else f"{mean} ± {std:.2g}"


def _label(row: Row) -> str:
    return ", ".join(f"{name}={value}" for name, value in row["settings"].items())


def _summaries(rows: Sequence[Row]) -> dict[str, Any]:
    return {_label(row): row["across_tasks"] for row in rows if row["across_tasks"]}


def plot(rows: Sequence[Row]) -> bytes | None:
    """A PNG of each seed's return, beside the data's own. None if nothing was played."""
    from matplotlib.figure import Figure

    from offline_rl.evaluation.curves import colour

    metric = "normalized" if any("normalized" in row["metrics"] for row in rows) else "return_mean"
    rows = [row for row in rows if metric in row["metrics"]]
    if not rows:
        return None
    summaries = _summaries(rows)
    figure = Figure(figsize=(7, 1.3 + 0.3 * (len(rows) + 2 * len(summaries))), layout="constrained")
    axes, labels = figure.subplots(), list[str]()
    for row in rows:
        seeds, reference = _known(row, metric), Reference(**row["reference"])
        logged = (
            reference.normalized(reference.logged) if metric == "normalized" else reference.logged
        )
        axes.plot(seeds, [len(labels)] * len(seeds), "o", c=colour(0), alpha=0.7, label="A seed")
        if logged is not None:
            axes.plot(logged, len(labels), "|", c=colour(1), ms=14, mew=2, label="The data's own")
        labels.append(" ".join(filter(None, [row["task"], _label(row)])))
    for (label, summary), (name, title) in itertools.product(
        summaries.items(), _STATISTICS.items()
    ):
        axes.plot(summary[name]["value"], len(labels), "kD")
        if summary[name]["low"] is not None:
            ends = [summary[name]["low"], summary[name]["high"]]
            axes.plot(ends, [len(labels)] * 2, "k", label="95% interval")
        labels.append(f"{title} {label}".strip())
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel("Normalised return" if metric == "normalized" else "Return")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    handles = {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(handles.values()), loc="outside upper right", ncols=3, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
