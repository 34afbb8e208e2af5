"""`OnlineBatches`: a learner's batches in a run that goes on online."""

from collections.abc import Callable

import torch
from torch import Tensor

from offline_rl.core import column_names
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.randomness import below
from offline_rl.distributed.group import LearnerGroup
from offline_rl.loader.batch_builder import rank_rows
from offline_rl.loader.collation import Batch, nested
from offline_rl.loader.loader import Loader
from offline_rl.loader.stores.base import Cursor
from offline_rl.loader.stores.resident import ResidentStore
from offline_rl.training.task import LearnerTask

# Beyond this share of the memory budget, the oldest play is no longer sampled.
_BUDGET_SHARE = 0.25


class OnlineBatches:
    """Batches of logged data, and from the first round on of the policy's own play too.

    The log keeps the critic from forgetting, and has up to half of the rows, as in RLPD (Ball et
    al. 2023). But a policy is drawn towards the actions in its batches. So the log's share falls as
    the play outgrows it, and the older half of the play is not sampled. The column `is_play` tells
    the rows apart.
    """

    def __init__(
        self, task: LearnerTask, group: LearnerGroup, play: Callable[[int], EpisodeArrays | None]
    ) -> None:
        """`play` gives the episodes of a round, if it has any."""
        assert task.length.rounds is not None
        self._task = task
        self._group = group
        self._play = play
        self._rounds = task.length.rounds
        self._log = task.loader(group)
        self._step = task.start.step
        self._rounds_played = 0
        # The play that is sampled, by round.
        self._played: dict[int, EpisodeArrays] = {}
        self._own: Loader | None = None
        self._is_play = self._rows_after(task.algorithm.batch_size)

    @property
    def cursor(self) -> Cursor:
        """The position in the logged data. The position in the play is computed from the step."""
        return self._log.cursor

    def __next__(self) -> Batch:
        round = self._rounds.at(self._step)
        if round >= self._rounds_played:
            self._begin(round)
        self._step += 1
        batch = next(self._log)
        if self._own is not None:
            logged, own = (column_names.flatten("", each) for each in (batch, next(self._own)))
            batch = nested({name: self._merged(logged[name], own[name]) for name in logged})
        time_axis = [1] if self._task.batch_plan.sample_spec.seq_len else []
        return batch | {"is_play": self._is_play.view(-1, *time_axis)}

    def _rows_after(self, logged_rows: float) -> Tensor:
        """Marks rows by their place in the global batch, so any number of learners agree."""
        group = self._group
        rows = rank_rows(self._task.algorithm.batch_size, group.rank, group.world)
        return torch.arange(rows.start, rows.stop, device=group.device) >= logged_rows

    def _merged(self, logged: Tensor, own: Tensor) -> Tensor:
        other_axes = [1] * (logged.ndim - 1)
        return torch.where(self._is_play.view(-1, *other_axes), own, logged)

    def _drop_old_play(self, round: int) -> None:
        room = _BUDGET_SHARE * self._task.data.memory.budget
        for number in list(self._played)[:-1]:
            if number < round // 2 or sum(each.nbytes for each in self._played.values()) > room:
                del self._played[number]

    def _begin(self, round: int) -> None:
        """Adds this round's episodes to the buffer. A resumed run adds earlier rounds' too."""
        task, group = self._task, self._group
        for number in range(self._rounds_played, round + 1):
            if (episodes := self._play(number)) is not None:
                self._played[number] = episodes
            self._drop_old_play(round)
        self._rounds_played = round + 1
        arrays = EpisodeArrays.concat(list(self._played.values()))
        batch_size = task.algorithm.batch_size
        logged, played = self._rounds.logged_steps, self._rounds.played_by(round)
        self._is_play = self._rows_after(batch_size / 2 * (logged / (logged + played)) ** 2)
        self._own = Loader(
            ResidentStore(arrays, task.play_plan.sample_spec, group.device, group.on_device),
            task.play_plan,
            batch_size,
            seed=int(below(2**62, task.settings.seed, round, 1)[0]),
            rank=group.rank,
            world_size=group.world,
            device=group.device,
            cursor={"position": (self._step - self._rounds.start_of(round)) * batch_size},
        )
