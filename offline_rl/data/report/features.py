"""Statistics of each feature, and the mean reward of each action, over all the steps."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core import column_names, page
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import abridged
from offline_rl.core.page import Html, tag
from offline_rl.core.specs import Array
from offline_rl.data import frames, labels
from offline_rl.data.labels import MOST_LABELS
from offline_rl.data.report import plots
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats

_MOST_FEATURES = 200
_MOST_CHOICES = 30
_ACTION_PANELS = 8
_BINS = 10
_WANTED = frozenset(["obs", "action", "reward"])
# By the name of an action's part and a choice or bin: the rewards' count, sum and sum of squares.
_Sums = dict[tuple[str, Any], Array]


def statistics(source: Source, stats: DatasetStats) -> Html:
    """A table with a row for each number or label of the observation and the action."""
    parts = list(source.map(_moments, source.request(_WANTED)))
    rows: list[list[str]] = []
    for name in parts[0]:
        count, mean, variance, low, high, total = np.stack([part[name] for part in parts], 1)
        weights = count / np.maximum(1, count.sum(0))
        overall = (weights * mean).sum(0)
        spread = np.sqrt((weights * (variance + (mean - overall) ** 2)).sum(0))
        missing = 1 - count.sum(0) / total.sum(0)
        names = frames.component_names(name, source.schema.specs[name].shape, source.reading)
        columns = zip(names, overall, spread, low.min(0), high.max(0), missing, strict=False)
        for feature, *figures, share in columns:
            note = f"{share:.1%} missing" if share else "constant" * bool(figures[2] == figures[3])
            rows.append([feature, *(f"{each:.4g}" if share < 1 else "" for each in figures), note])
    for name in labels.text_columns(source.schema.specs):
        # Text that only one row has may be a name or a note, and a report gets passed around.
        repeated = [label for label, count in stats.counts[name].most_common() if count > 1]
        commonest = [repr(label)[:30] for label in repeated] or ["text that never repeats"]
        feature = source.reading.roles.get(name, (name,))[0]
        rows.append([feature, "", "", "", "", abridged(commonest, 4)])
    if len(rows) > _MOST_FEATURES:
        rows[_MOST_FEATURES:] = [[f"and {len(rows) - _MOST_FEATURES:,} more"]]
    return page.table(["Feature", "Mean", "Std", "Min", "Max", ""], rows)


def _moments(block: Episodes) -> dict[str, Array]:
    """By column, `[6, D]`: count, mean, variance, min and max of finite values, then all rows."""
    found = {}
    for name, spec in block.specs.items():
        if column_names.root(name) in _WANTED and not spec.encoding and len(spec.shape) < 2:
            rows = np.asarray(block.decoded(name), np.float64)
            values = np.ma.masked_invalid(rows.reshape(len(rows), -1))
            figures = [values.count(0), values.mean(0).filled(0), values.var(0).filled(0)]
            bounds = [values.min(0).filled(np.inf), values.max(0).filled(-np.inf)]
            found[name] = np.array([*figures, *bounds, np.full(values.shape[1], len(rows))])
    return found


def reward_by_action(source: Source, stats: DatasetStats) -> Iterator[Html]:
    """Mean rewards: a table for a discrete action, and a plot for each continuous component."""
    specs = source.schema.specs
    choices = [
        name
        for name in column_names.under("action", stats.counts)
        if len(stats.counts[name]) <= (_MOST_CHOICES if specs[name].is_float else MOST_LABELS)
    ]
    ranges = {
        n: stats.ranges[n] for n in column_names.under("action", stats.ranges) if n not in choices
    }
    # By the name of each component: its column, its index in that, and the edges of its bins.
    binned = {
        component: (name, index, np.linspace(low[index], high[index], _BINS + 1))
        for name, (low, high, _) in ranges.items()
        for index, component in enumerate(
            frames.component_names(name, specs[name].shape, source.reading)
        )
    }
    binned = dict(list(binned.items())[:_ACTION_PANELS])
    sums: _Sums = collections.defaultdict(lambda: np.zeros(3))
    for part in source.map(functools.partial(_sums, choices, binned), source.request(_WANTED)):
        for key, values in part.items():
            sums[key] += values

    def figures(name: str) -> list[tuple[Any, float, float, float]]:
        """For each choice or bin: itself, its steps, its mean reward, and a 95% margin."""
        own = sorted((key[1], *values) for key, values in sums.items() if key[0] == name)
        return [
            (group, n, total / n, 1.96 * np.sqrt(max(0, squares / n - (total / n) ** 2) / n))
            for group, n, total, squares in own
        ]

    for name in choices:
        commonest = sorted(figures(name), key=lambda row: -row[1])[:_MOST_CHOICES]
        rows = [[g, f"{n:,.0f}", f"{mean:.4g} ± {margin:.2g}"] for g, n, mean, margin in commonest]
        yield page.table([name, "Steps", "Mean reward"], rows)
    drawn = []
    for component, (_, _, edges) in binned.items():
        if found := figures(component):
            bins, _, means, margins = np.transpose(found)
            centres = ((edges[:-1] + edges[1:]) / 2)[bins.astype(int)]
            drawn.append(plots.means(component, centres, means, margins))
    yield tag("div", *drawn, class_="plots")


def _sums(choices: list[str], binned: dict[str, tuple[str, int, Array]], block: Episodes) -> _Sums:
    groups = {name: np.asarray(block.decoded(name)).ravel() for name in choices}
    for component, (name, index, edges) in binned.items():
        values = block.columns[name].reshape(block.steps, -1)[:, index]
        groups[component] = np.searchsorted(edges[1:-1], values, "right")
    rewards = block.columns["reward"].astype(np.float64)
    is_finite = np.isfinite(rewards)
    sums: _Sums = {}
    for name, values in groups.items():
        distinct, group = np.unique(values[is_finite], return_inverse=True)
        totals = np.array([np.bincount(group, rewards[is_finite] ** power) for power in range(3)])
        sums |= {(name, each): totals[:, at] for at, each in enumerate(distinct.tolist())}
    return sums
