"""What the learners are given, and what they report."""

import dataclasses

from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.distributed.group import LearnerGroup
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.batching import rank_rows
from offline_rl.loader.loader import Loader
from offline_rl.loader.stores.base import Cursor
from offline_rl.loader.stores.rank_reader import RankReader
from offline_rl.loader.stores.resident import ResidentStore
from offline_rl.loader.stores.streaming import StreamingStore
from offline_rl.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class LearnerState:
    """All that changes as a run goes on. Randomness follows from the seed and the step."""

    step: int = 0
    # `networks.NAME` for weights and running means, and `adam.MOMENT.NAME` for the optimiser.
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    # One for each learner.
    cursors: list[Cursor] = dataclasses.field(default_factory=lambda: [{}])


@dataclasses.dataclass(frozen=True)
class LearnerReport:
    """The first learner's news: its step, and metrics and a state when they are due."""

    step: int
    metrics: dict[str, float] | None = None
    state: LearnerState | None = None


@dataclasses.dataclass(frozen=True)
class LearnerTask:
    """All that a learner needs, in a form that can be sent to another process."""

    algorithm: Algorithm
    networks: nn.ModuleDict
    batch_plan: BatchPlan
    settings: Settings
    start: LearnerState
    has_pictures: bool
    # For data that is streamed. Resident data comes beside the task, so that it can be shared.
    reader: RankReader | None = None

    def loader(self, arrays: EpisodeArrays | None, group: LearnerGroup) -> Loader:
        """This learner's endless batches, from where the start state left off."""
        if arrays is None:
            return self._streaming_loader(group)
        return Loader(
            ResidentStore(arrays, self.batch_plan.sample_spec, group.device, group.world),
            self.batch_plan,
            self.algorithm.batch_size,
            self.settings.seed,
            rank=group.rank,
            world_size=group.world,
            device=group.device,
            cursor=self.start.cursors[0],
        )

    def _streaming_loader(self, group: LearnerGroup) -> Loader:
        """Each learner reads episodes of its own, and fills its share of the batch from them."""
        assert self.reader is not None
        memory = dataclasses.replace(self.reader.memory, learners=group.on_node)
        reader = dataclasses.replace(
            self.reader, memory=memory, rank=group.rank, world_size=group.world
        )
        cursors = self.start.cursors
        if len(cursors) == group.world:
            cursor = cursors[group.rank]
        else:
            cursor = max(cursors, key=lambda cursor: cursor.get("pass", -1))
        return Loader(
            StreamingStore(reader, self.settings.reuse),
            self.batch_plan,
            len(rank_rows(self.algorithm.batch_size, group.rank, group.world)),
            self.settings.seed,
            device=group.device,
            cursor=cursor,
        )
