"""Shows a dataset's inspection as text, and as one self-contained HTML page."""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import imagecodecs
import numpy as np

from offline_rl.core import column_names, images, page
from offline_rl.core.episodes import Episodes
from offline_rl.core.limits import format_size
from offline_rl.core.page import Html, tag
from offline_rl.core.specs import Array, Spec
from offline_rl.core.terminal import lines, printable
from offline_rl.data import labels
from offline_rl.data.reading import Reading
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.data.storage.store import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FRAMES = 8
_ACTION_PANELS = 4
_LABEL_BARS = 10
_LABEL_LENGTH = 20
_PANELS_IN_A_ROW = 3
_STYLE = ".frames img{width:11.5%;margin-right:1%;image-rendering:pixelated}"


def facts(summary: Mapping[str, Any]) -> dict[str, str]:
    """The result of `inspect` as a table of labels and texts."""
    data_format = summary["format"]
    if not summary["time_ordered"]:
        data_format += " (single transitions with no time order)"
    endings = "{terminated:,} terminated, {truncated:,} truncated, {unfinished:,} with no end flag"
    steps = "{steps:,}; {without_final_obs:,} lack the observation after them"
    sizes = summary["memory_bytes"]
    memory = f"{format_size(sizes['decoded'])} to train from memory"
    if 2 * sizes["encoded"] < sizes["decoded"]:
        memory += f", or {format_size(sizes['encoded'])} with images left encoded"
    reading = lines(Reading.from_json(summary["reading"]).lines())
    return {
        "Format": data_format,
        "Reading": reading or "as the format defines",
        "Episodes": f"{summary['episodes']:,}: {endings.format(**summary)}",
        "Steps": steps.format(**summary),
        "Returns": _format_statistics(summary["returns"]),
        "Lengths": _format_statistics(summary["lengths"]),
        "Spaces": lines(f"{name}: {space}" for name, space in summary["spaces"].items()),
        "Columns": lines(f"{name}: {spec}" for name, spec in summary["columns"].items()),
        "Memory": memory,
    }


def _format_statistics(statistics: Mapping[str, float] | None) -> str:
    if not statistics:
        return "none"
    return ", ".join(f"{name} {value:.5g}" for name, value in statistics.items())


def write_report(
    path: PathLike, source: Source, stats: DatasetStats, summary: Mapping[str, Any]
) -> None:
    """Writes an HTML page with the facts, the warnings, histograms and sample frames."""
    messages = summary["warnings"]
    body = [
        tag("h1", source.description),
        page.facts(facts(summary)),
        tag("h2", "Warnings"),
        page.warnings(messages) if messages else tag("p", "None."),
        tag("h2", "Distributions"),
        page.figure(_histograms(source, stats), "Histograms of returns, lengths and actions"),
        *_frame_sections(source),
    ]
    page.write(path, source.description, body, _STYLE)


def _histograms(source: Source, stats: DatasetStats) -> "Figure":
    from matplotlib.figure import Figure

    sample = source.sample
    panels = {"Episode length": stats.table["length"]}
    if "reward" in sample.columns:
        panels["Episode return"] = stats.table["return"]
    labelled = labels.labelled_columns(stats, sample.specs, source.spaces)
    counted = [name for name in column_names.under("action", labelled) if name in stats.counts]
    numeric = [name for name in column_names.under("action", sample.specs) if name not in counted]
    for label, values in _action_components(sample, numeric)[:_ACTION_PANELS]:
        panels[f"{label}, first {sample.steps:,} steps"] = values
    counted = counted[:_ACTION_PANELS]
    rows = math.ceil((len(panels) + len(counted)) / _PANELS_IN_A_ROW)
    figure = Figure(figsize=(10, 2.7 * rows), layout="constrained")
    for index, (title, values) in enumerate(panels.items(), 1):
        _draw_histogram(figure.add_subplot(rows, _PANELS_IN_A_ROW, index), title, values)
    for index, name in enumerate(counted, len(panels) + 1):
        _draw_labels(figure.add_subplot(rows, _PANELS_IN_A_ROW, index), name, stats.counts[name])
    return figure


def _draw_labels(axes: "Axes", name: str, counts: collections.Counter[Any]) -> None:
    commonest = dict(counts.most_common(_LABEL_BARS))
    positions = range(len(commonest))
    axes.barh(positions, list(commonest.values()))
    names = [printable(label)[:_LABEL_LENGTH] for label in commonest]
    axes.set_yticks(positions, names, parse_math=False)
    axes.invert_yaxis()
    axes.locator_params("x", integer=True, nbins=4)
    axes.set_xlabel("steps")
    title = name if len(commonest) == len(counts) else f"{name}, the {_LABEL_BARS} commonest"
    axes.set_title(title, parse_math=False, fontsize=11)


def _action_components(sample: Episodes, names: list[str]) -> list[tuple[str, Array]]:
    """A label and the `[steps]` values of each number in an action."""
    labelled = []
    for name in names:
        components = sample.columns[name].reshape(sample.steps, -1).T
        for index, values in enumerate(components):
            label = f"{name}[{index}]" if len(components) > 1 else name
            labelled.append((label, values))
    return labelled


def _draw_histogram(axes: "Axes", title: str, values: Array) -> None:
    values = values[np.isfinite(values)].astype(np.float64)
    bin_per_integer = _are_few_integers(values)
    bins = np.arange(values.min() - 0.5, values.max() + 1).tolist() if bin_per_integer else 30
    axes.hist(values, bins, rwidth=0.9)
    axes.locator_params("y", integer=True)
    axes.locator_params("x", integer=bin_per_integer, nbins=6)
    axes.set_ylabel("episodes" if title.startswith("Episode ") else "steps")
    axes.set_title(title, parse_math=False, fontsize=11)


def _are_few_integers(values: Array) -> bool:
    if len(values) == 0 or (values % 1).any():
        return False
    return bool(np.ptp(values) < 30 and np.abs(values).max() < 2**40)


def _frame_sections(source: Source) -> Iterator[Html]:
    """HTML that shows evenly spaced frames of each image observation in the first episode."""
    episode = source.sample.select(slice(0, 1))
    for name in column_names.under("obs", episode.specs):
        spec = episode.specs[name]
        if not _looks_like_image(spec):
            continue
        column = episode.columns[name]
        rows = np.unique(np.linspace(0, len(column) - 1, _FRAMES).astype(int))
        if spec.encoding:
            frames = images.decode(column.take(rows), spec)
        else:
            frames = column.take(rows, axis=0)
        tags = []
        for frame in _grey_or_rgb(frames):
            tags.append(page.image(imagecodecs.png_encode(np.ascontiguousarray(frame)), name))
        yield tag("h2", f"{name} through the first episode")
        yield tag("div", *tags, class_="frames")


def _looks_like_image(spec: Spec) -> bool:
    """Whether rows are bytes on two or three axes, two of which are 8 or longer."""
    return spec.dtype == "uint8" and len(spec.shape) in (2, 3) and sorted(spec.shape)[-2] >= 8


def _grey_or_rgb(frames: Array) -> Array:
    """`[N, H, W]` or `[N, H, W, 3]`. Of any other number of channels, the last one is kept."""
    if frames.ndim != 4:
        return frames
    channels_first = frames.shape[3] > 4
    if channels_first:
        frames = frames.transpose(0, 2, 3, 1)
    return frames if frames.shape[3] == 3 else frames[..., -1]
