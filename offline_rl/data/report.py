"""An inspection as text, and as one self-contained HTML page."""

import base64
import html
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import imagecodecs
import numpy as np

from offline_rl.core import column_names, images
from offline_rl.core.errors import UserError
from offline_rl.core.limits import format_size
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.data.storage.files import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FRAMES, _ACTION_PANELS = 8, 4
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;max-width:62em;margin:2em auto;padding:0 1em;color:#222}
th{text-align:left;padding-right:2em;vertical-align:top;font-weight:600}td{white-space:pre-line}
img{max-width:100%}.frames img{width:11.5%;margin-right:1%;image-rendering:pixelated}
h1{font-size:1.4em}h1,li,td{overflow-wrap:anywhere}li{color:#8a4b00}"""


def facts(summary: Mapping[str, Any]) -> dict[str, str]:
    def spread(values: Mapping[str, float] | None) -> str:
        return (
            ", ".join(f"{name} {value:.5g}" for name, value in values.items()) if values else "none"
        )

    endings = "{terminated:,} terminated, {truncated:,} truncated, {unfinished:,} with no end flag"
    memory = summary["memory_bytes"]
    encoded = f", or {format_size(memory['encoded'])} with images left encoded" * (
        2 * memory["encoded"] < memory["decoded"]
    )
    return {
        "Format": summary["format"]
        + ("" if summary["time_ordered"] else " (single transitions with no time order)"),
        "Episodes": f"{summary['episodes']:,}: {endings.format(**summary)}",
        "Steps": "{steps:,}; {without_final_obs:,} lack the observation after them".format(
            **summary
        ),
        "Returns": spread(summary["returns"]),
        "Lengths": spread(summary["lengths"]),
        "Spaces": "\n".join(f"{name}: {space}" for name, space in summary["spaces"].items()),
        "Columns": "\n".join(f"{name}: {spec}" for name, spec in summary["columns"].items()),
        "Memory": f"{format_size(memory['decoded'])} to train from memory{encoded}",
    }


def write_report(
    path: PathLike, source: Source, dataset_stats: DatasetStats, summary: Mapping[str, Any]
) -> None:
    title = html.escape(source.description)
    rows = "".join(
        f"<tr><th>{n}</th><td>{html.escape(text)}</td></tr>" for n, text in facts(summary).items()
    )
    warnings = "".join(f"<li>{html.escape(warning)}</li>" for warning in summary["warnings"])
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        f"<h1>{title}</h1><table>{rows}</table>",
        "<h2>Warnings</h2>" + (f"<ul>{warnings}</ul>" if warnings else "<p>None.</p>"),
        "<h2>Distributions</h2>"
        + _image(
            _png_of(_histograms(source, dataset_stats)),
            "Histograms of returns, lengths and actions",
        ),
        *_frames(source),
    ]
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text("\n".join(page), "utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}.") from error


def _histograms(source: Source, dataset_stats: DatasetStats) -> "Figure":
    from matplotlib.figure import Figure

    sample = source.sample
    panels = {"Episode length": dataset_stats.table["length"]}
    if "reward" in sample.columns:
        panels["Episode return"] = dataset_stats.table["return"]
    parts = {
        n: sample.columns[n].reshape(sample.steps, -1).T
        for n in column_names.under("action", sample.columns)
    }
    actions = [
        (n + f"[{i}]" * (len(rows) > 1), row)
        for n, rows in parts.items()
        for i, row in enumerate(rows)
    ]
    panels |= {
        f"{name}, first {sample.steps:,} steps": row for name, row in actions[:_ACTION_PANELS]
    }
    figure = Figure(figsize=(10, 2.7 * -(-len(panels) // 3)), layout="constrained")
    for index, (title, values) in enumerate(panels.items(), 1):
        values = values[np.isfinite(values)].astype(np.float64)
        axes = figure.add_subplot(-(-len(panels) // 3), 3, index)
        few = (
            len(values)
            and not (values % 1).any()
            and np.ptp(values) < 30
            and np.abs(values).max() < 2**40
        )
        bins = np.arange(values.min() - 0.5, values.max() + 1).tolist() if few else 30
        axes.hist(values, bins, rwidth=0.9)
        axes.locator_params("y", integer=True)
        axes.locator_params("x", integer=bool(few), nbins=6)
        axes.set_ylabel("episodes" if title.startswith("Episode ") else "steps")
        axes.set_title(title, parse_math=False, fontsize=11)
    return figure


def _frames(source: Source) -> Iterator[str]:
    first = source.sample.select(slice(0, 1))
    for name in column_names.under("obs", first.specs):
        spec, column = first.specs[name], first.columns[name]
        if spec.dtype != "uint8" or len(spec.shape) not in (2, 3) or sorted(spec.shape)[-2] < 8:
            continue
        rows = column.take(
            np.unique(np.linspace(0, len(column) - 1, _FRAMES).astype(int)),
            **({} if spec.encoding else {"axis": 0}),
        )
        frames = images.decode(rows, spec) if spec.encoding else rows
        if frames.ndim == 4:
            frames = frames if frames.shape[3] <= 4 else frames.transpose(0, 2, 3, 1)
            frames = frames if frames.shape[3] == 3 else frames[..., -1]
        shown = "".join(
            _image(imagecodecs.png_encode(np.ascontiguousarray(frame)), name) for frame in frames
        )
        yield f"<h2>{html.escape(name)} through the first episode</h2>"
        yield f'<div class="frames">{shown}</div>'


def _png_of(figure: "Figure") -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, dpi=100, metadata={"Software": None})
    return stream.getvalue()


def _image(png: bytes | bytearray, text: str) -> str:
    content = base64.b64encode(png).decode()
    return f'<img alt="{html.escape(text)}" src="data:image/png;base64,{content}">'
