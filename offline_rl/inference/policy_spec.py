"""A policy's design: all that it takes, besides tensors, to build it again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.connectors import base
from offline_rl.connectors.base import Connector, Decoder, Stats
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import is_model_input, model_inputs
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import (
    Spaces,
    Spec,
    spaces_from_json,
    spaces_to_json,
    specs_from_json,
    specs_to_json,
)
from offline_rl.inference.actor import Actor, EnvSpec, acting_stages
from offline_rl.inference.policy import Policy
from offline_rl.models import saving
from offline_rl.models.config import Model
from offline_rl.models.networks import NetworkFactory

Tensors = Mapping[str, Tensor]


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    # The user's list, with None for those that acting does not need.
    connectors: list[Connector | None]
    # What the chain starts from, with images decoded.
    inputs: dict[str, Spec]
    model: Model
    # As the model gives them, before the chain is undone.
    actions: Spaces
    squashed: bool
    env_spec: EnvSpec
    env: str | None

    @staticmethod
    def of(
        chain: Chain, factory: NetworkFactory, squashed: bool, env_spec: EnvSpec, env: str | None
    ) -> "PolicySpec":
        stages = acting_stages(chain, factory.inputs)
        numbers = {stage.number for stage in stages}
        connectors = [c if n in numbers else None for n, c in enumerate(chain.connectors, 1)]
        read = {key for stage in stages for key, _ in stage.inputs}
        inputs = {
            name: spec
            for name, spec in chain.inputs.items()
            if name in read
            or is_model_input(name)
            or column_names.root(name) in ("action", "action_mask")
        }
        inputs |= {s.connector.column: s.spec for s in stages if isinstance(s.connector, Decoder)}
        return PolicySpec(
            connectors, inputs, factory.model, factory.actions, squashed, env_spec, env
        )

    def policy(self, tensors: Tensors) -> Policy:
        chain = build(self.connectors, self.inputs, stats_from(tensors))
        for stage in chain.stages.values():
            if not stage.fitted:
                raise UserError(
                    f"{stage} has no saved statistics. Use the code that the run was trained with."
                )
        with torch.random.fork_rng([]):
            factory = NetworkFactory(self.model, model_inputs(chain.output_specs), self.actions)
            network = factory.policy(squashed=self.squashed)
        try:
            network.load_state_dict(with_prefix_removed("networks.policy.", tensors))
        except RuntimeError as error:
            raise UserError(
                f"The saved weights do not fit the model: {' '.join(str(error).split())} "
                "Use the code that the run was trained with."
            ) from error
        return Policy(Actor(chain, network, self.env_spec), self.env)

    def to_json(self, factory: NetworkFactory) -> dict[str, Any]:
        return {
            "connectors": [
                c and base.describe(c) | {"decodes": isinstance(c, Decoder)}
                for c in self.connectors
            ],
            "inputs": specs_to_json(self.inputs),
            "model": saving.describe(factory),
            "actions": spaces_to_json(self.actions),
            "squashed": self.squashed,
            "env": self.env,
            "env_actions": spaces_to_json(self.env_spec.actions),
            "env_observations": specs_to_json(self.env_spec.observations),
            "normalized_actions": self.env_spec.normalized,
        }

    @staticmethod
    def from_json(fields: Mapping[str, Any], model: nn.Module | None = None) -> "PolicySpec":
        env_spec = EnvSpec(
            spaces_from_json(fields["env_actions"]),
            specs_from_json(fields["env_observations"]),
            fields["normalized_actions"],
        )
        return PolicySpec(
            [_connector(described) for described in fields["connectors"]],
            specs_from_json(fields["inputs"]),
            saving.restore(fields["model"], model),
            spaces_from_json(fields["actions"]),
            fields["squashed"],
            env_spec,
            fields["env"],
        )


def _connector(described: Mapping[str, Any] | None) -> Connector | None:
    try:
        return None if described is None else base.restore(described)
    except UserError:
        # A decoder serves only to judge the policy on data, so acting goes on without its code.
        if described and described["decodes"]:
            return None
        raise


def stats_to_tensors(stats: Mapping[str, Stats]) -> dict[str, Tensor]:
    return {
        f"stats.{stage}.{n}": v.contiguous().clone()
        for stage, own in stats.items()
        for n, v in own.items()
    }


def stats_from(tensors: Tensors) -> dict[str, Stats]:
    stats: dict[str, Stats] = {}
    for key, value in with_prefix_removed("stats.", tensors).items():
        stage, _, name = key.rpartition(".")
        stats.setdefault(stage, {})[name] = value
    return stats


def with_prefix_removed(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): v for name, v in tensors.items() if name.startswith(prefix)}
