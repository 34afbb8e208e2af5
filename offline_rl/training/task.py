"""What the learners are given, and what they report."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.core import serialization
from offline_rl.distributed import node_sharing
from offline_rl.distributed.group import LearnerGroup
from offline_rl.inference.policy_spec import with_prefix_removed
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.loader import Loader
from offline_rl.loader.opening import OpenData
from offline_rl.loader.prefetch import in_background
from offline_rl.loader.stores.base import Cursor
from offline_rl.loader.stores.streaming import Feeder
from offline_rl.models.action_rules import ActionRule
from offline_rl.models.encoders import own_encoders
from offline_rl.training.length import RunLength
from offline_rl.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class LearnerState:
    """All that changes as a run goes on. Randomness follows from the seed and the step."""

    step: int = 0
    # `networks.NAME` for weights and running means, and `adam.MOMENT.NAME` for the optimiser.
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    # The loader's position, which all learners share.
    cursor: Cursor = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class LearnerReport:
    """What the first learner reports: its step, and its metrics and state when they are due."""

    step: int
    metrics: dict[str, float] | None = None
    state: LearnerState | None = None
    # `Learner.describe()`: in the first report, and again if a fast path is given up.
    about: dict[str, Any] | None = None
    # Sent with `state` by a learner in this process, which pauses while the listener uses them.
    networks: dict[str, nn.Module] | None = None


@dataclasses.dataclass(frozen=True)
class PlayRequest:
    """The first learner asks for a round of online play, by the policy with these weights."""

    round: int
    state: LearnerState
    # As in a `LearnerReport`.
    networks: dict[str, nn.Module] | None = None


# A listener answers a report with whether to stop, and a `PlayRequest` with the round's episodes.
Listener = Callable[[LearnerReport | PlayRequest], Any]


@dataclasses.dataclass(frozen=True)
class LearnerTask:
    """All that a learner needs, in a form that can be sent to another process."""

    algorithm: Algorithm
    networks: nn.ModuleDict
    rule: ActionRule
    data: OpenData
    settings: Settings
    start: LearnerState
    has_pictures: bool
    length: RunLength
    # For the policy's own play, if the run goes online.
    play_plan: BatchPlan

    @property
    def batch_plan(self) -> BatchPlan:
        return self.data.plan

    @functools.cached_property
    def has_user_loss_or_model(self) -> bool:
        return not serialization.is_ours(type(self.algorithm)) or bool(own_encoders(self.networks))

    def networks_at(self, state: LearnerState) -> dict[str, nn.Module]:
        """A copy of the networks with these weights."""
        networks = copy.deepcopy(self.networks)
        networks.load_state_dict(with_prefix_removed("networks.", state.tensors), strict=False)
        return dict(networks.items())

    def loader(self, group: LearnerGroup) -> Loader:
        """This learner's rows of the endless batches, from where the start state left off."""
        feed: Feeder = in_background
        if group.world > 1:
            feed = functools.partial(node_sharing.each_once_per_node, group.for_feeding())
        return Loader(
            self.data.store(group.device, group.on_device, self.settings.reuse, feed),
            self.batch_plan,
            self.algorithm.batch_size,
            self.settings.seed,
            rank=group.rank,
            world_size=group.world,
            device=group.device,
            cursor=self.start.cursor,
        )
