"""`OnlinePlay`: plays a run's online rounds, saves each as data, and lays it out for sampling."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from offline_rl.checkpoints.folder import ONLINE, RunFolder
from offline_rl.core import column_names
from offline_rl.core.addresses import joined
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.data import writing
from offline_rl.data.dataset import source_of
from offline_rl.data.opening import read
from offline_rl.data.sketch import EpisodeSketch
from offline_rl.data.stats import DatasetStats
from offline_rl.envs import making
from offline_rl.evaluation.rollouts import MOST_AT_ONCE
from offline_rl.inference.policy import Policy
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.recording.exploring import explore
from offline_rl.training import agreeing
from offline_rl.training.logs import Record
from offline_rl.training.settings import Settings
from offline_rl.training.setup import RunSetup

_FEWEST_AT_ONCE = 4
# With no time limit of its own, an episode is cut at twice the log's longest, or at this.
_LONGEST_EPISODE = 1000


class OnlinePlay:
    """A round is whole episodes, so a checkpoint needs no state of the environments.

    A round that the folder already holds is read and not played again. So a run that is resumed
    loses no finished play, and learns what an unbroken one would.
    """

    def __init__(self, setup: RunSetup, settings: Settings, folder: RunFolder) -> None:
        assert setup.task.length.rounds is not None
        self._setup = setup
        self._settings = settings
        self._folder = folder
        self._rounds = setup.task.length.rounds
        self.trained_on = setup.trained_on
        # By round: the episodes and the steps that it played.
        self._counts: dict[int, tuple[int, int]] = {}

    def round(self, number: int, policy: Policy) -> tuple[EpisodeArrays | None, Record]:
        """The round's episodes and metrics. It has none if earlier rounds played its steps."""
        earlier = np.sum([(0, 0), *(self._counts[each] for each in range(number))], 0)
        first_episode, played = map(int, earlier)
        self._counts[number] = (0, 0)
        name = f"{ONLINE}/round-{number:05d}"
        if not self._is_saved(name):
            steps = range(self._rounds.played_by(number) - played, self._rounds.steps - played)
            if steps.start <= 0:
                return None, {}
            self._play(policy, steps, first_episode, joined(self._folder.address, name))

        data = read(joined(self._folder.address, name), engine="local")
        episodes = list(data)
        # So that `compare` does not judge the policy on its own play.
        stats = DatasetStats.merge(
            source_of(data).map(functools.partial(DatasetStats.of, spaces={}))
        )
        self.trained_on = EpisodeSketch.of(stats.table, self.trained_on)
        self._counts[number] = (len(episodes), sum(map(len, episodes)))
        plan = self._setup.task.batch_plan
        block = Episodes.concat([_as_logged(each, policy, plan) for each in episodes])
        if number == 0 and "reward" in plan.wanted:
            agreeing.check_rewards(self._setup.stats, block.columns["reward"])
        record = {"online_steps": played + block.steps, "online_return": block.returns.mean()}
        return plan.decode(plan.to_arrays(block)), {k: float(v) for k, v in record.items()}

    def _is_saved(self, name: str) -> bool:
        """Whether the round was written to the end. An interrupted write leaves hidden files."""
        files = self._folder.storage.entries(f"{self._folder.path}/{name}")
        return any(file.endswith(".parquet") and not file.startswith(".") for file in files)

    def _play(self, policy: Policy, steps: range, first_episode: int, out: str) -> None:
        assert self._settings.env is not None
        # If the policy looked again in mid-chunk, the chunk's end would show how its start went,
        # and the critic would favour proposals whose end looks like a success.
        policy._actor.play = self._settings.chunk or 1
        lengths = self._setup.stats.table["length"]
        count = int(np.clip(steps.start // lengths.mean(), _FEWEST_AT_ONCE, MOST_AT_ONCE))
        with contextlib.ExitStack() as stack:
            envs = [stack.enter_context(making.create(self._settings.env)) for _ in range(count)]
            has_limit = envs[0].spec is not None and envs[0].spec.max_episode_steps
            longest = math.inf if has_limit else max(_LONGEST_EPISODE, 2 * int(lengths.max()))
            episodes = explore(policy, envs, steps, longest, self._settings.seed, first_episode)
            spaces = making.spaces_of(envs[0])
            writing.write(
                episodes, out, format="parquet", layout=None, spaces=spaces, overwrite=True
            )


def _as_logged(episode: Episode, policy: Policy, plan: BatchPlan) -> Episodes:
    """An episode with the columns, shapes and units that the chain gets from the log."""
    specs = {name: policy._inputs[name] for name in column_names.under("obs", policy._inputs)}
    observations, _ = policy._tensors(specs, episode.obs, None, {})
    actions = policy._as_logged(column_names.flatten("action", episode.actions))
    columns: dict[str, Any] = {"reward": episode.rewards, **episode.extras}
    for name, rows in (observations | actions).items():
        columns[name] = rows.numpy().reshape(-1, *policy._actor.chain.inputs[name].shape)
    # The policy's inputs are already decoded.
    encoded = [name for name in observations if plan.chain.inputs[name].encoding]
    baked = {name: (plan.chain.readers_of(name)[0].signature,) for name in encoded}
    block = Episodes.single(columns, episode.id, episode.terminated, episode.truncated)
    return block.replace(baked=baked)
