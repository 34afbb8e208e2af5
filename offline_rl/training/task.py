"""What the learners are given, and what they report."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.distributed.group import LearnerGroup
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.collation import FlatBatch
from offline_rl.loader.prefetch import on_side_stream
from offline_rl.loader.stores import resident, streaming
from offline_rl.loader.stores.rank_reader import RankReader
from offline_rl.loader.stores.resident import Cursor
from offline_rl.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class LearnerState:
    """All that changes as a run goes on. Randomness follows from the seed and the step."""

    step: int
    # `networks.NAME` for weights and running means, and `adam.MOMENT.NAME` for the optimiser.
    tensors: dict[str, Tensor]
    # One for each learner.
    cursors: list[Cursor]


@dataclasses.dataclass(frozen=True)
class LearnerReport:
    step: int
    metrics: dict[str, float] | None = None
    state: LearnerState | None = None


@dataclasses.dataclass(frozen=True)
class LearnerTask:
    algorithm: Algorithm
    networks: nn.ModuleDict
    batch_plan: BatchPlan
    settings: Settings
    start: LearnerState
    has_pictures: bool
    # For data that is streamed. Resident data comes beside the job, so that it can be shared.
    shards: RankReader | None = None

    def batches(
        self, arrays: EpisodeArrays | None, group: LearnerGroup
    ) -> Iterator[tuple[FlatBatch, Cursor]]:
        size, cursors = self.algorithm.batch_size, self.start.cursors
        common: dict[str, Any] = {
            "device": group.device,
            "cursor": cursors[group.rank % len(cursors)],
        }
        if arrays is not None:
            batches = resident.batches(
                arrays,
                self.batch_plan,
                size,
                self.settings.seed,
                rank=group.rank,
                world=group.world,
                **common,
            )
            return on_side_stream(batches, group.device)
        assert self.shards is not None
        if len(cursors) != group.world:
            common["cursor"] = max(cursors, key=lambda cursor: cursor.get("pass", -1))
        memory = dataclasses.replace(self.shards.memory, learners=group.on_node)
        shards = dataclasses.replace(self.shards, memory=memory, rank=group.rank, world=group.world)
        start, stop = resident.share_of(size, group.rank, group.world)
        return on_side_stream(
            streaming.batches(shards, stop - start, reuse=self.settings.reuse, **common),
            group.device,
        )
