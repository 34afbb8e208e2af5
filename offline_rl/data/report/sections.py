"""The page of `inspect --report`. What is wrong comes first."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core import column_names, page
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import abridged
from offline_rl.core.page import Html, tag
from offline_rl.data import figures, frames, labels
from offline_rl.data.report import cameras, features, plots, text
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.data.storage.store import PathLike

_ACTION_PANELS = 4
_MOST_EPISODES = 300
_LINES_IN_A_PLOT, _MOST_LINES = 6, 24
_STYLE = """
.frames img{width:11.5%;margin-right:1%;image-rendering:pixelated}
.plots,.episode{display:flex;flex-wrap:wrap;gap:.5em 1em;align-items:flex-start}
.plots img{width:19em}.episode>div{flex:1 1 22em}.episode img{width:100%;max-width:32em}
figure{margin:0 0 1em}figcaption{overflow-wrap:anywhere;color:#555}
.wide{overflow:auto;max-height:32em}.wide td,.wide th{white-space:nowrap}
.wide th{position:sticky;top:0;background:#fff}.warnings li{white-space:pre-line}"""


def write_report(
    path: PathLike,
    source: Source,
    stats: DatasetStats,
    summary: Mapping[str, Any],
    shown: Mapping[int, Episodes],
) -> None:
    """`shown` are the episodes to show in full, by their positions."""
    table = figures.of_episodes(source) if stats.ordered else None
    problems = [*summary["warnings"], *(_standing_out(table) if table else ())]
    body = [
        tag("h1", source.description),
        tag("h2", "What looks wrong"),
        page.warnings(problems) if problems else tag("p", "Nothing."),
    ]
    for position, episode in shown.items():
        body += _episode(position, episode, source, table)
    body += [tag("h2", "The data"), page.facts(text.facts(summary))]
    body += [tag("h2", "Features"), tag("div", features.statistics(source, stats), class_="wide")]
    body += [tag("h2", "Distributions"), tag("div", *_distributions(source, stats), class_="plots")]
    if "reward" in source.schema.specs:
        caution = "These are means of the log, where each action was taken in other states."
        body += [tag("h2", "Reward by action"), tag("p", caution)]
        body += features.reward_by_action(source, stats)
    first = source.sample.select(slice(0, 1))
    for name in () if shown else cameras.names_in(first):
        body += [tag("h2", f"{name} through the first episode"), cameras.strip(first, name)]
    if table:
        body += [tag("h2", "Episodes"), *_episodes(table)]
    page.write(path, source.description, body, _STYLE)


def _standing_out(table: Columns) -> Iterator[str]:
    positions: dict[str, list[str]] = {}
    for position in np.flatnonzero(table["stands_out"]):
        for reason in table["stands_out"][position].split(", "):
            positions.setdefault(reason, []).append(str(position))
    for reason, own in positions.items():
        yield f"{reason.capitalize()}: episode{'s' * (len(own) > 1)} {abridged(own, 12)}."


def _episodes(table: Columns) -> Iterator[Html]:
    count = len(table["id"])
    order = np.argsort(table["stands_out"] == "", kind="stable")[:_MOST_EPISODES]
    listed = f"The first {len(order)} of {count:,} are listed. " * (len(order) < count)
    yield tag("p", f"Those that stand out come first. {listed}To see one, add --episode N.")
    ends = np.where(
        table["terminated"], "terminated", np.where(table["truncated"], "truncated", "")
    )
    forms = {"length": ",", "return": ".4g", "idle": ".0%", "frozen": ".0%", "jerk": ".2f"}
    forms |= {"action_scale": ".2f"}
    forms = {name: form for name, form in forms.items() if not np.isnan(table[name]).all()}
    rows = [
        [
            n,
            table["stands_out"][n],
            table["id"][n],
            *(format(table[k][n], f) for k, f in forms.items()),
            ends[n],
        ]
        for n in order
    ]
    heads = [
        "N",
        "Stands out",
        "Id",
        *(name.replace("_", " ").capitalize() for name in forms),
        "End",
    ]
    yield tag("div", page.table(heads, rows), class_="wide")


def _episode(position: int, episode: Episodes, source: Source, table: Columns | None) -> list[Html]:
    """Its cameras as video, beside plots over time."""
    about = f"Id {episode.ids[0]}, {episode.steps:,} steps"
    if "reward" in episode.columns:
        about += f", return {episode.returns[0]:.4g}"
    if table and table["stands_out"][position]:
        about += f". It stands out: {table['stands_out'][position]}"
    videos = [cameras.video(episode, name) for name in cameras.names_in(episode)]
    drawn = []
    for role in ("action", "reward", "obs"):
        for name in column_names.under(role, episode.specs):
            spec = episode.specs[name]
            if len(spec.shape) > 1 or spec.encoding not in (None, "text"):
                continue
            rows = np.asarray(episode.decoded(name))
            series = list(
                frames.components(
                    name, rows[..., :_MOST_LINES] if spec.shape else rows, source.reading
                ).items()
            )
            for start in range(0, len(series), _LINES_IN_A_PLOT):
                drawn.append(plots.over_time(name, dict(series[start : start + _LINES_IN_A_PLOT])))
    sides = (
        [tag("div", *videos), tag("div", *drawn)]
        if videos
        else [tag("div", each) for each in drawn]
    )
    return [
        tag("h2", f"Episode {position}"),
        tag("p", f"{about}."),
        tag("div", *sides, class_="episode"),
    ]


def _distributions(source: Source, stats: DatasetStats) -> Iterator[Html]:
    sample = source.sample
    yield plots.histogram("Episode length", stats.table["length"], "episodes")
    if "reward" in sample.columns:
        yield plots.histogram("Episode return", stats.table["return"], "episodes")
    labelled = labels.labelled_columns(stats, sample.specs, source.spaces)
    counted = [name for name in column_names.under("action", labelled) if name in stats.counts]
    for name in counted[:_ACTION_PANELS]:
        yield plots.label_counts(name, stats.counts[name])
    numbers: dict[str, Any] = {}
    for name in column_names.under("action", sample.specs):
        if name not in counted:
            rows = sample.columns[name].reshape(sample.steps, -1)
            names = frames.component_names(name, sample.specs[name].shape, source.reading)
            numbers |= dict(zip(names, rows.T, strict=True))
    for name in list(numbers)[:_ACTION_PANELS]:
        yield plots.histogram(f"{name}, first {sample.steps:,} steps", numbers[name], "steps")
