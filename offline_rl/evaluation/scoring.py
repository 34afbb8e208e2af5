"""Scores logged steps under policies, giving the columns that offline estimates are made from."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from offline_rl.core import column_names, memory
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, UserError
from offline_rl.core.progress import Progress
from offline_rl.core.randomness import uniform
from offline_rl.core.specs import Array
from offline_rl.data import labels
from offline_rl.data.reading import check_same_order
from offline_rl.data.source import Source
from offline_rl.data.stats import content_hashes
from offline_rl.evaluation.logged_outputs import PolicyOnLogs, StepOutputs
from offline_rl.inference.policy import Policy
from offline_rl.models.action_rules import ActionRule

# The columns that can give the logging policy's probability of each action.
PROBABILITY_COLUMNS = ("action_logp", "action_prob")
_FIT_METRICS = ("nll", "accuracy", "mse")
_SAMPLED_ACTIONS = 8
_BLOCK_ROWS = 2**14
# The scores are held as parts, joined and standardised, and the estimators have arrays too.
_COPIES, _ESTIMATOR_BYTES_A_STEP = 3, 150


@dataclasses.dataclass
class Scores:
    """Columns of whole episodes, end to end."""

    # `length`, `terminated`, and a random `draw` by which to sample them.
    episodes: Columns
    # `reward`, the policy's `log_prob` and the logger's `logged_log_prob`. For a critic, also its
    # `features`, the encoded `action`, and encoded actions `drawn` from the policy.
    steps: Columns

    @property
    def nbytes(self) -> int:
        return cols.nbytes(self.episodes) + cols.nbytes(self.steps)

    def sampled(self, share: float) -> "Scores":
        is_kept = self.episodes["draw"] < share
        episodes = np.flatnonzero(is_kept)
        steps = np.flatnonzero(np.repeat(is_kept, self.episodes["length"]))
        return Scores(cols.take_all(self.episodes, episodes), cols.take_all(self.steps, steps))

    @staticmethod
    def concat(parts: Sequence["Scores"]) -> "Scores":
        episodes = cols.concat_all([part.episodes for part in parts])
        return Scores(episodes, cols.concat_all([part.steps for part in parts]))


@dataclasses.dataclass
class ScoredData:
    """The outcome of a policy's pass over the data."""

    # The scores of the episodes whose draw is below `share`.
    scores: Scores
    share: float
    # A row for every episode, with the columns that `EpisodeSketch` takes, and its `return`.
    table: Columns

    def sampled(self, share: float) -> "ScoredData":
        if share == self.share:
            return self
        return ScoredData(self.scores.sampled(share), share, self.table)

    @property
    def warnings(self) -> list[str]:
        used = len(self.scores.episodes["length"])
        count = len(self.table["length"])
        if used == count:
            return []
        return [
            f"To keep within the memory budget, the estimates use a random {used:,} of the "
            f"{count:,} episodes. For more, raise --memory-budget (memory_budget=)."
        ]


class Scorer:
    """Runs one policy on blocks of a source, and keeps the mean of how well it fits them.

    Args:
        for_models: Also gives what fitting a critic or a behaviour model needs.
        may_lack_actions: A logged label that the policy does not have is then no error.
    """

    def __init__(
        self,
        policy: Policy,
        source: Source,
        *,
        greedy: bool,
        for_models: bool,
        may_lack_actions: bool = False,
    ) -> None:
        actor = policy._actor
        if actor.conditions or type(actor.rule) is not ActionRule:
            raise UserError(
                "A policy that takes a goal, or that acts through a critic, cannot be judged on "
                "logged data. Evaluate it in an environment."
            )
        if actor.noise_spec or actor.chain.chunk:
            kind = "gives samples, and has no density" if actor.noise_spec else "acts in chunks"
            raise UserError(
                "Evaluating on data needs the probability of each logged action, and this policy "
                f"{kind}. Evaluate it in an environment, or see val_mse in its run's metrics."
            )
        check_same_order(policy._features.reading, source.reading)
        coder = labels.LabelCoder.for_policy(
            policy._features.labels, actor.chain.inputs, source.schema.specs
        )
        self._coder = dataclasses.replace(coder, checks_actions=not may_lack_actions)
        self._policy_on_logs = PolicyOnLogs(actor, labels.coded(source, self._coder))
        self._fills = policy._features.fills
        self._head = actor.network.head
        self._greedy = greedy or not self._head.has_density
        self._for_models = for_models
        self._generator = torch.Generator().manual_seed(0)
        self._totals: dict[str, float] = collections.defaultdict(float)
        self.steps = 0

    @property
    def fit(self) -> dict[str, float]:
        """`nll`, and `accuracy` or `mse`, over all steps so far."""
        return {name: total / self.steps for name, total in self._totals.items()}

    @property
    def has_probabilities(self) -> bool:
        """Whether the policy gives its actions a probability. A greedy continuous one does not."""
        return is_discrete(self._head) or not self._greedy

    def __call__(self, block: Episodes, draws: Array) -> Scores:
        if self._coder.labels or self._coder.as_numbers:
            block = self._coder(block)
        block.require_finite(("obs", "action", "reward"), self._fills)
        steps = cols.concat_all([self._of_batch(batch) for batch in self._policy_on_logs(block)])
        for name in _FIT_METRICS:
            if name in steps:
                self._totals[name] += float(steps.pop(name).sum(dtype=np.float64))
        self.steps += block.steps

        if "reward" in block.columns:
            steps["reward"] = block.columns["reward"].astype(np.float64)
        if self.has_probabilities and "reward" in steps:
            steps |= _logged_log_prob(block, is_density=not is_discrete(self._head))
        episodes = {"length": block.lengths, "terminated": block.terminated, "draw": draws}
        return Scores(episodes, steps)

    def _of_batch(self, batch: StepOutputs) -> Columns:
        action = column_names.nest("action", batch.action)
        is_possible = self._head.actions.contains(action)
        values = dict(batch.distribution.agreement(action))
        if self._head.has_density:
            log_prob = batch.distribution.log_prob(action, clip=False) - batch.log_jacobian
            values["nll"] = torch.where(is_possible, -log_prob, torch.inf)
        if self.has_probabilities:
            values["log_prob"] = values["accuracy"].log() if self._greedy else -values["nll"]
        if self._for_models:
            # The log may range wider than the policy does.
            values["action"] = self._head.actions.encode(action, clip=False) * is_possible[:, None]
            values["features"] = batch.features
            values["drawn"] = self._drawn(batch)
        return {name: tensor.numpy() for name, tensor in values.items()}

    def _drawn(self, batch: StepOutputs) -> Tensor:
        """`[steps, draws, width]`: the policy's own actions, encoded."""
        actions = self._head.actions
        drawn = []
        if self._greedy:
            drawn.append(batch.distribution.mode())
        else:
            # Evenly spaced draws from a random start cover the distribution well.
            start = torch.rand(len(batch.features), actions.size, generator=self._generator)
            for draw in range(_SAMPLED_ACTIONS):
                noise = (start + draw / _SAMPLED_ACTIONS) % 1
                drawn.append(batch.distribution.sample(noise.clamp(1e-6, 1 - 1e-6)))
        return torch.stack([actions.encode(action) for action in drawn], 1)


def score(scorer: Scorer, source: Source, shows_progress: bool, policies: int = 1) -> ScoredData:
    """Scores the source's episodes in one pass.

    Whenever the scores of this many `policies` would outgrow the budget, it drops a random half of
    the episodes.
    """
    budget = source.budget.nbytes
    kept: list[Scores] = []
    tables = []
    share = 1.0
    episodes = 0
    needed = 0
    with Progress("Scoring", "episode", None, shows_progress) as bar:
        for block in (part for read in source.map() for part in read.in_blocks(_BLOCK_ROWS)):
            scores = scorer(block, draws=uniform(np.arange(episodes, episodes + len(block))))
            episodes += len(block)
            tables.append(_table_of(block))
            longest = int(block.lengths.max())
            for_longest = _bytes_needed(scores, policies) * longest / block.steps
            memory.require(for_longest, budget, f"Evaluating an episode of {longest:,} steps")
            kept.append(scores.sampled(share))
            needed += _bytes_needed(kept[-1], policies)
            while needed > memory.workspace(budget):
                share /= 2
                kept = [each.sampled(share) for each in kept]
                needed = sum(_bytes_needed(each, policies) for each in kept)
            bar.advance(len(block), block.steps)
    if not needed:
        memory.require(2 * memory.workspace(budget), budget, "Evaluating these long episodes")
    return ScoredData(Scores.concat(kept), share, cols.concat_all(tables))


def is_discrete(head: torch.nn.Module) -> bool:
    return all(component.space.discrete for component in head.actions.components)  # type: ignore[union-attr]


def _bytes_needed(scores: Scores, policies: int) -> int:
    steps = int(scores.episodes["length"].sum())
    return _COPIES * policies * scores.nbytes + _ESTIMATOR_BYTES_A_STEP * steps


def _table_of(block: Episodes) -> Columns:
    return {
        "id": block.ids,
        "length": block.lengths,
        "terminated": block.terminated,
        "content": content_hashes(block),
        "return": block.returns if "reward" in block.columns else np.zeros(len(block)),
    }


def _logged_log_prob(block: Episodes, is_density: bool) -> Columns:
    """The logging policy's log-probability of each action, if the data has it."""
    name = next((name for name in PROBABILITY_COLUMNS if name in block.columns), None)
    if name is None:
        return {}
    log_prob = torch.tensor(block.columns[name], dtype=torch.float64)
    if name == "action_prob":
        log_prob = log_prob.log()
    valid = log_prob.isfinite()
    if not is_density:
        valid &= log_prob < 1e-3
    if not valid.all():
        place = block.place(name, int((~valid).nonzero()[0]))
        allowed = "above 0" if is_density else "above 0 and at most 1"
        raise DataError(
            f"{place}: '{name}' must give the logged action a probability {allowed}. Repair the "
            "column, or remove it."
        )
    return {"logged_log_prob": log_prob.numpy()}
