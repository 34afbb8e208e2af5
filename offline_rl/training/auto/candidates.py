"""The algorithms that `Auto` tries on some data."""

import dataclasses
import functools
from typing import NamedTuple

from offline_rl.algorithms.auto import Auto
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC
from offline_rl.algorithms.flow import Flow
from offline_rl.algorithms.iql import IQL
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.rebrac import ReBRAC
from offline_rl.core import column_names
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.models.config import Model
from offline_rl.training.length import usual_updates

CLONE = "BC"
# From this many steps on, noise limits what is learned, and larger batches average it away.
_LARGE_LOG, _LARGE_BATCH = 100_000, 1024
# Below this many, a narrower network does as well, in a third of the time.
_WIDE_LOG = 500_000
# Episodes that all end, in this many steps on average, need no discount.
_SHORT_EPISODE = 30


class Facts(NamedTuple):
    episodes: int
    steps: int
    all_end: bool
    has_rewards: bool
    has_pictures: bool

    @property
    def trial_share(self) -> float:
        """A trial's share of the final run's updates. A small log has none to spare."""
        return 0.6 if self.steps >= _LARGE_LOG else 1

    @staticmethod
    def of(source: Source) -> "Facts":
        of_block = functools.partial(DatasetStats.of, spaces={}, fills=True)
        stats = DatasetStats.merge(source.map(of_block, source.request(frozenset(["reward"]))))
        specs = source.schema.specs
        observed = [specs[name] for name in column_names.under("obs", specs)]
        return Facts(
            stats.episodes,
            stats.steps,
            all_end=bool(stats.table["terminated"].all()),
            has_rewards="reward" in specs and bool(stats.table["return"].any()),
            has_pictures=any(each.is_image or each.is_channels_last_image for each in observed),
        )


class Candidate(NamedTuple):
    algorithm: Algorithm
    # None is the default model.
    model: Model | None
    # For the whole of the data.
    updates: int


def for_data(auto: Auto, facts: Facts) -> dict[str, Candidate]:
    """By name, with the clone first. One that does not suit the actions will refuse them."""
    shared = {}
    if facts.steps >= _LARGE_LOG and not facts.has_pictures:
        shared = {"batch_size": _LARGE_BATCH, "lr": 2e-3}
    updates = usual_updates(facts.steps, facts.has_pictures)
    updates //= 3 if shared else 1
    defaults = dataclasses.asdict(Auto())
    shared |= {name: own for name, own in dataclasses.asdict(auto).items() if own != defaults[name]}
    is_narrow = facts.steps < _WIDE_LOG and not facts.has_pictures
    model = Model(hidden=(128, 128)) if is_narrow else None

    algorithms: dict[str, Algorithm] = {CLONE: BC()}
    if facts.has_rewards:
        is_short = facts.all_end and facts.steps <= _SHORT_EPISODE * facts.episodes
        algorithms |= {"MARWIL": MARWIL(), "IQL": IQL(gamma=1) if is_short else IQL()}
        algorithms["ReBRAC"] = ReBRAC()
        if not is_short:
            # It stays near the better episodes, so a log can judge it where it cannot the others.
            algorithms["MARWIL-with-lapses"] = MARWIL(lapses=True)
    else:
        algorithms |= {"BC-with-decay": BC(weight_decay=0.3), "Flow": Flow()}
    return {
        name: Candidate(dataclasses.replace(algorithm, **shared), model, updates)  # type: ignore[arg-type]
        for name, algorithm in algorithms.items()
    }
