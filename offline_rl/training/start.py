"""`Start`: what a run takes over from an earlier one. This base class takes over nothing.

Its subclasses are in `resuming.py` and `warm_start.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from offline_rl.algorithms.discounting import USUAL_HORIZON
from offline_rl.connectors.base import Connector, Stats
from offline_rl.core.specs import Spaces
from offline_rl.data.labels import LabelCoder, Labels
from offline_rl.data.sketch import EpisodeSketch
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.inference.actor import EnvSpec
from offline_rl.inference.features import Features
from offline_rl.training.request import RunRequest
from offline_rl.training.task import LearnerState

# A run's `policy`, `algorithm`, `connectors`, `settings` and `data`, as its checkpoints hold them.
Description = Mapping[str, Any]


class FirstState(NamedTuple):
    """The state that the learners begin with, and lines that tell the user of it."""

    state: LearnerState
    notes: list[str]
    # If the weights are ready for online play: the step at which it may begin. Otherwise None.
    offline_steps: int | None = None


class Start:
    """Each method gets what a new run would use, and returns what this run uses."""

    # The episodes that the weights have already been trained on.
    trained_on: EpisodeSketch | None = None

    def request(self, request: RunRequest) -> RunRequest:
        return request

    def fixed_coder(self, source: Source) -> LabelCoder | None:
        """An earlier run's mapping from labels to codes, or None to fit one on this data."""
        return None

    def labels(self, found: Labels) -> Labels:
        return found

    def stats(
        self, connectors: Sequence[Connector], source: Source, data: DatasetStats
    ) -> dict[str, Stats]:
        """By stage name, the statistics that are not to be fitted again."""
        return {}

    def actions(
        self, model_actions: Spaces, env_spec: EnvSpec, is_declared: bool, has_mask: bool
    ) -> tuple[Spaces, EnvSpec]:
        """`is_declared` says that the action space is an environment's, or stored with the data."""
        return model_actions, env_spec

    def allowed(self, allowed: tuple[bool, ...] | None) -> tuple[bool, ...] | None:
        """The discrete choices that the policy may take. None is all."""
        return allowed

    def horizon(self, found: int) -> int:
        """How many steps the default discount looks ahead."""
        return found

    def features(self, features: Features) -> Features:
        return features

    def first_state(self, description: Description, networks: nn.ModuleDict) -> FirstState:
        return FirstState(LearnerState(), [])


def horizon_of(run: Description, found: int) -> int:
    """Critics that are taken over keep the horizon that their values were learned for."""
    fields = run["algorithm"]["fields"]
    if "gamma" not in fields:
        return found
    return int(run.get("horizon", USUAL_HORIZON)) if fields["gamma"] is None else USUAL_HORIZON


def allowed_by_either(
    allowed: tuple[bool, ...] | None, policy: Description
) -> tuple[bool, ...] | None:
    """The union of `allowed` and the saved policy's allowed actions. None allows them all."""
    saved = policy["allowed_actions"]
    if allowed is None or not saved or len(saved) != len(allowed):
        return None
    return tuple(np.logical_or(saved, allowed).tolist())
