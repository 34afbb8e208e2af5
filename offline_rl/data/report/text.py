"""The result of `inspect` as labels and texts."""

from collections.abc import Mapping
from typing import Any

from offline_rl.core.limits import format_size
from offline_rl.core.terminal import lines
from offline_rl.data.reading import Reading


def facts(summary: Mapping[str, Any]) -> dict[str, str]:
    """The result of `inspect` as a table of labels and texts."""
    data_format = summary["format"]
    if not summary["time_ordered"]:
        data_format += " (single transitions with no time order)"
    endings = "{terminated:,} terminated, {truncated:,} truncated, {unfinished:,} with no end flag"
    steps = "{steps:,}; {without_final_obs:,} lack the observation after them"
    sizes = summary["memory_bytes"]
    memory = f"{format_size(sizes['decoded'])} decoded, before any connector"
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
