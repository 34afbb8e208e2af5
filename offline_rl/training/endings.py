"""Decides whether episodes that the log does not mark as terminated ended with their outcome."""

from collections.abc import Iterator

import numpy as np

from offline_rl.core.episodes import Episodes
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.source import Partition, ReadRequest, Source
from offline_rl.data.stats import DatasetStats

NOTE = "Rewards come only at an episode's last step, so each is taken as its final outcome"


def rewards_are_outcomes(stats: DatasetStats) -> bool:
    """Whether cut episodes are paid only at their end, as with success labels or one-step logs.

    Bootstrapping from the last observation would then pay that reward again and again.
    """
    table = stats.table
    is_open = ~table["terminated"].astype(bool) & table["lacks_final_obs"].astype(bool)
    is_paid_at_end = np.array_equal(table["return"], table["last_reward"])
    return bool(stats.ordered and is_paid_at_end and table["last_reward"][is_open].any())


def with_terminal_ends(source: Source) -> Source:
    """The source with each episode that has no final observation marked as terminated."""
    return source.wrapped(_terminated)


def _terminated(partition: Partition, request: ReadRequest) -> Iterator[Episodes | ReadWarning]:
    for block in partition(request):
        if isinstance(block, Episodes):
            terminated = block.terminated | ~block.has_final_obs
            block = block.replace(terminated=terminated, truncated=block.truncated & ~terminated)
        yield block
