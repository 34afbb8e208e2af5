"""`PolicySpec`, and the names that connector statistics have among a checkpoint's tensors."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from offline_rl import algorithms  # noqa: F401  (saved policies name their heads)
from offline_rl.connectors import base
from offline_rl.connectors.base import Connector, Decoder, Stats
from offline_rl.connectors.builtin import tabular  # noqa: F401  (saved chains name its classes)
from offline_rl.connectors.graph import probing
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage, is_model_input, model_inputs
from offline_rl.core import column_names, serialization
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
from offline_rl.inference.critic import Critic
from offline_rl.inference.features import Features
from offline_rl.inference.policy import Policy
from offline_rl.models import saving
from offline_rl.models.action_rules import ActionRule
from offline_rl.models.base import Network
from offline_rl.models.config import Model
from offline_rl.models.networks import NetworkFactory, distinct_tensors, evaluating
from offline_rl.models.value_units import ValueUnits
from offline_rl.seeding import seeded

Tensors = Mapping[str, Tensor]
# The name of the checkpoint's tensor that holds the fields of the critic's `ValueUnits`.
CRITIC_UNITS = "critic_units"


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    """Everything besides tensors that is needed to build a policy again."""

    # The user's list, with None for those that acting does not need.
    connectors: list[Connector | None]
    # The chain's input columns, with images decoded.
    inputs: dict[str, Spec]
    model: Model
    # The spaces of the model's actions, before the chain is undone.
    actions: Spaces
    # For each network that acts: its `recipe`.
    networks: dict[str, dict[str, Any]]
    rule: ActionRule
    env_spec: EnvSpec
    # The id of the run's environment.
    env: str | None = None
    features: Features = dataclasses.field(default_factory=Features)
    # The observations that `act` takes beside the present one, such as `goal`.
    conditions: tuple[str, ...] = ()
    # How many actions the network gives at once, and how many of them are played.
    chunk: int | None = None
    play: int = 1
    # For each network that gives `Policy.values`: its `recipe`.
    critics: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(
        chain: Chain,
        factory: NetworkFactory,
        networks: Mapping[str, Any],
        rule: ActionRule,
        **others: Any,
    ) -> "PolicySpec":
        """The spec of a policy trained with this chain, keeping only what acting needs."""
        stages = acting_stages(chain, factory.inputs)
        acting_numbers = {stage.number for stage in stages}
        connectors = [
            connector if number in acting_numbers else None
            for number, connector in enumerate(chain.connectors, 1)
        ]
        return PolicySpec(
            connectors=connectors,
            inputs=_acting_inputs(chain, stages),
            model=factory.model,
            actions=factory.actions,
            networks={name: networks[name].recipe for name in rule.networks},
            rule=rule,
            chunk=chain.chunk,
            **others,
        )

    def policy(self, tensors: Tensors) -> Policy:
        """Builds the policy on the CPU, from a checkpoint's weights and connector statistics."""
        chain = self._chain(stats_from(tensors))
        inputs = model_inputs(chain.output_specs, self.conditions)
        factory = NetworkFactory(self.model, inputs, self.actions, self.chunk)
        recipes = self.networks | self.critics
        with seeded():
            networks = {name: factory.from_recipe(each) for name, each in recipes.items()}
        _load_weights(nn.ModuleDict(networks).eval(), with_prefix_removed("networks.", tensors))
        critic = None
        if self.critics:
            critics = {name: networks[name] for name in self.critics}
            critic = Critic(critics, ValueUnits(*tensors[CRITIC_UNITS].tolist()))
        return self._acting_with(chain, {name: networks[name] for name in self.networks}, critic)

    @contextlib.contextmanager
    def borrowing(
        self, networks: Mapping[str, Any], stats: Mapping[str, Stats]
    ) -> Iterator[Policy]:
        """A policy that acts with a learner's own networks, on their device, during the block."""
        acting = {name: networks[name] for name in self.networks}
        with evaluating(acting.values()):
            yield self._acting_with(self._chain(stats), acting)

    def _chain(self, stats: Mapping[str, Stats]) -> Chain:
        chain = build(self.connectors, self.inputs, stats, chunk=self.chunk)
        for stage in chain.stages.values():
            if not stage.fitted:
                raise UserError(
                    f"{stage} has no saved statistics. Use the code that the run was trained with."
                )
        return chain

    def _acting_with(
        self, chain: Chain, networks: Mapping[str, Network], critic: Critic | None = None
    ) -> Policy:
        actor = Actor(chain, networks, self.rule, self.env_spec, self.play)
        return Policy(actor, self.env, self.features, critic)

    def to_json(self, factory: NetworkFactory, chain: Chain) -> dict[str, Any]:
        pairs = zip(self.connectors, probing.described(chain), strict=True)
        return {
            "connectors": [
                None
                if connector is None or described is None
                else described | {"decodes": self._only_decodes(connector)}
                for connector, described in pairs
            ],
            "inputs": specs_to_json(self.inputs),
            "model": saving.describe(factory),
            "actions": spaces_to_json(self.actions),
            "networks": self.networks,
            "critics": self.critics,
            "rule": serialization.describe(self.rule),
            "conditions": list(self.conditions),
            "env": self.env,
            "env_actions": spaces_to_json(self.env_spec.actions),
            "env_observations": specs_to_json(self.env_spec.observations),
            "normalized_actions": self.env_spec.normalized,
            "allowed_actions": self.env_spec.allowed,
            "features": self.features.to_json(),
            "chunk": self.chunk,
            "play": self.play,
        }

    def _only_decodes(self, connector: Connector) -> bool:
        """Whether it only decodes stored data, so that acting on live observations can skip it."""
        return isinstance(connector, Decoder) and not self.features.text_decoders([connector])

    @staticmethod
    def from_json(fields: Mapping[str, Any], model: nn.Module | None = None) -> "PolicySpec":
        """The inverse of `to_json`. `model` is a user's encoder, which replaces the saved one."""
        allowed = fields["allowed_actions"]
        env_spec = EnvSpec(
            actions=spaces_from_json(fields["env_actions"]),
            observations=specs_from_json(fields["env_observations"]),
            normalized=fields["normalized_actions"],
            allowed=None if allowed is None else tuple(allowed),
        )
        return PolicySpec(
            connectors=connectors_from_json(fields["connectors"]),
            inputs=specs_from_json(fields["inputs"]),
            model=saving.restore(fields["model"], model),
            actions=spaces_from_json(fields["actions"]),
            networks=fields["networks"],
            rule=serialization.restore(ActionRule, fields["rule"], "action rule"),
            env_spec=env_spec,
            env=fields["env"],
            features=Features.from_json(fields["features"]),
            conditions=tuple(fields["conditions"]),
            chunk=fields["chunk"],
            play=fields["play"],
            critics=fields["critics"],
        )


def _load_weights(networks: nn.Module, saved: Tensors) -> None:
    """A frozen encoder that several networks share is saved under the first one's name only."""
    named = networks.state_dict(keep_vars=True)
    aliases = named.keys() - distinct_tensors(named).keys()
    try:
        networks.load_state_dict({name: named[name] for name in aliases} | dict(saved))
    except RuntimeError as error:
        on_one_line = " ".join(str(error).split())
        raise UserError(
            f"The saved weights do not fit the model: {on_one_line} "
            "Use the code that the run was trained with."
        ) from error


def _acting_inputs(chain: Chain, stages: list[Stage]) -> dict[str, Spec]:
    """The chain's input columns that acting needs, with encoded ones as they are when decoded."""
    read = {key for stage in stages for key, _ in stage.inputs}
    inputs = {}
    for name, spec in chain.inputs.items():
        is_action_or_mask = column_names.root(name) in ("action", "action_mask")
        if name in read or is_model_input(name) or is_action_or_mask:
            inputs[name] = spec
    for stage in stages:
        if isinstance(stage.connector, Decoder):
            inputs[stage.connector.column] = stage.spec
    return inputs


def connectors_from_json(described: Sequence[Mapping[str, Any] | None]) -> list[Connector | None]:
    return list(map(_connector_from_json, described))


def _connector_from_json(described: Mapping[str, Any] | None) -> Connector | None:
    if described is None:
        return None
    try:
        return base.restore(described)
    except UserError:
        # A decoder serves only to evaluate the policy on data, so acting goes on without its code.
        if described["decodes"]:
            return None
        raise


def stats_to_tensors(stats: Mapping[str, Stats]) -> dict[str, Tensor]:
    """Copies of the stages' statistics, each named `stats.STAGE.NAME` for a checkpoint."""
    tensors = {}
    for stage, stage_stats in stats.items():
        for name, value in stage_stats.items():
            tensors[f"stats.{stage}.{name}"] = value.contiguous().clone()
    return tensors


def stats_from(tensors: Tensors) -> dict[str, Stats]:
    """The inverse of `stats_to_tensors`. Other tensors are ignored."""
    stats: dict[str, Stats] = {}
    for key, value in with_prefix_removed("stats.", tensors).items():
        stage, _, name = key.rpartition(".")
        stats.setdefault(stage, {})[name] = value
    return stats


def with_prefix_removed(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, named without it."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
