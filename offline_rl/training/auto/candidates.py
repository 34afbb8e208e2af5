"""The algorithms that `Auto` tries on some data."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from offline_rl.algorithms.auto import Auto
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC
from offline_rl.algorithms.discounting import USUAL_HORIZON, horizon_for
from offline_rl.algorithms.flow import Flow
from offline_rl.algorithms.flowq import FlowQ
from offline_rl.algorithms.iql import IQL
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.rebrac import ReBRAC
from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.models.config import Model
from offline_rl.training.length import usual_updates
from offline_rl.training.settings import Settings

CLONE = "BC"
# From this many steps on, noise limits what is learned, and larger batches average it away.
_LARGE_LOG, _LARGE_BATCH = 100_000, 1024
# A narrow network does as well as the default in a third of the time. From here on it is deeper.
_DEEP_LOG = 500_000
# Episodes that all end, in this many steps on average, need no discount.
_SHORT_EPISODE = 30
# In longer ones than this, chunks carry a late outcome back to its cause sooner.
_LONG_EPISODE, _CHUNK = 100, 5


class Facts(NamedTuple):
    episodes: int
    steps: int
    all_end: bool
    has_rewards: bool
    has_pictures: bool
    # Whether the rewards have just two values, as a label of success does.
    has_label: bool
    # Whether episodes earn more by lasting longer, so that the default discount is a slow one.
    is_about_lasting: bool

    @property
    def is_long(self) -> bool:
        return self.steps >= _LONG_EPISODE * self.episodes

    @property
    def trial_share(self) -> float:
        """A trial's share of the final run's updates. A small log has none to spare."""
        return 0.6 if self.steps >= _LARGE_LOG else 1

    @staticmethod
    def of(source: Source) -> "Facts":
        request = source.request(frozenset(["reward"]))
        rewards: set[float] = set()

        def noting_rewards() -> Iterator[DatasetStats]:
            for block_stats, block_rewards in source.map(_of_block, request):
                if len(rewards) <= 2:
                    rewards.update(block_rewards.tolist())
                yield block_stats

        stats = DatasetStats.merge(noting_rewards())
        specs = source.schema.specs
        observed = [specs[name] for name in column_names.under("obs", specs)]
        return Facts(
            stats.episodes,
            stats.steps,
            all_end=bool(stats.table["terminated"].all()),
            has_rewards="reward" in specs and bool(stats.table["return"].any()),
            has_pictures=any(each.is_picture for each in observed),
            has_label=len(rewards) == 2,
            is_about_lasting=horizon_for(stats) > USUAL_HORIZON,
        )


def _of_block(block: Episodes) -> tuple[DatasetStats, Array]:
    """Its statistics, and up to three of its distinct rewards."""
    rewards = np.unique(block.columns.get("reward", []))[:3]
    return DatasetStats.of(block, spaces={}, fills=True), rewards


class Candidate(NamedTuple):
    algorithm: Algorithm
    # None is the default model.
    model: Model | None
    # For the whole of the data.
    updates: int
    chunk: int | None = None


def for_data(auto: Auto, facts: Facts, settings: Settings) -> dict[str, Candidate]:
    """By name, with the clone first. One that does not suit the actions will refuse them."""
    defaults = dataclasses.asdict(Auto())
    chosen = {name: own for name, own in dataclasses.asdict(auto).items() if own != defaults[name]}
    hidden = (128, 128) if facts.steps < _DEEP_LOG else (128, 128, 128)
    model = None if facts.has_pictures else Model(hidden=hidden)
    found = {}
    for name, algorithm in _algorithms(facts, settings).items():
        if settings.online_steps and not algorithm._improves:
            continue
        updates = usual_updates(facts.steps, facts.has_pictures)
        # A critic that its policy climbs needs many updates more than it needs large ones.
        if facts.steps >= _LARGE_LOG and not facts.has_pictures and name != "ReBRAC":
            algorithm = dataclasses.replace(algorithm, batch_size=_LARGE_BATCH, lr=2e-3)
            updates //= 3
        chunk = _CHUNK if name == "FlowQ" and facts.is_long else None
        found[name] = Candidate(dataclasses.replace(algorithm, **chosen), model, updates, chunk)
    if not found:
        raise UserError("This log has no rewards to go on from. Add --goals, or no --online-steps.")
    return found


def _algorithms(facts: Facts, settings: Settings) -> dict[str, Algorithm]:
    if settings.goals:
        return {CLONE: BC(), "Flow": Flow(), "IQL": IQL(), "FlowQ": FlowQ()}
    if not facts.has_rewards:
        return {CLONE: BC(), "BC-with-decay": BC(weight_decay=0.3), "Flow": Flow()}
    is_short = facts.all_end and facts.steps <= _SHORT_EPISODE * facts.episodes
    algorithms: dict[str, Algorithm] = {
        CLONE: BC(),
        "MARWIL": MARWIL(),
        "IQL": IQL(gamma=1) if is_short else IQL(),
        "ReBRAC": ReBRAC(),
    }
    if facts.is_about_lasting and not settings.online_steps:
        # Its expectile then falls towards 0.5, where it learns what MARWIL does, more slowly.
        del algorithms["IQL"]
    if not is_short:
        # It stays near the better episodes, so a log can judge it where it cannot the others.
        algorithms["MARWIL-with-lapses"] = MARWIL(lapses=True)
    # Its proposals make it slow to judge on a log, so there it is tried only where others are weak.
    if settings.env is not None or settings.chunk or facts.has_label:
        algorithms["FlowQ"] = FlowQ()
    return algorithms
