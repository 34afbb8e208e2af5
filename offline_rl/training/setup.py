"""`set_up`: everything that happens between `train`'s arguments and the first update."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.algorithms import discounting
from offline_rl.algorithms.base import Algorithm
from offline_rl.checkpoints import shapes
from offline_rl.connectors import base
from offline_rl.connectors.builtin.rewards import fitted_scale
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core import serialization
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import UserError
from offline_rl.core.memory import Budget
from offline_rl.core.specs import Spaces
from offline_rl.core.terminal import lines
from offline_rl.data.labels import action_spaces
from offline_rl.data.sketch import EpisodeSketch
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.inference.features import Features
from offline_rl.inference.policy import Policy
from offline_rl.inference.policy_spec import (
    CRITIC_UNITS,
    PolicySpec,
    stats_to_tensors,
    with_prefix_removed,
)
from offline_rl.loader.opening import OpenData, Survey, open_data
from offline_rl.loader.preparing import baked
from offline_rl.loader.stores.loading import load_held_out
from offline_rl.models.action_rules import ActionRule
from offline_rl.models.base import Network
from offline_rl.models.networks import NetworkFactory, PolicyNetwork
from offline_rl.seeding import seeded
from offline_rl.training import agreeing, batch_planning, spaces
from offline_rl.training.length import RunLength
from offline_rl.training.request import RunRequest, saved_arguments
from offline_rl.training.start import Start
from offline_rl.training.surveying import TrainingData
from offline_rl.training.task import LearnerState, LearnerTask


@dataclasses.dataclass
class RunSetup:
    """What the learners get, and what the monitor needs to save and evaluate their work."""

    task: LearnerTask
    policy_spec: PolicySpec
    stats: DatasetStats
    held_out: EpisodeArrays | None
    # Recognises the training episodes in other data. None for transitions with no time order.
    trained_on: EpisodeSketch | None
    # What checkpoints and `config.json` say of the run.
    description: dict[str, Any]
    # For the terminal.
    summary: str

    def policy_tensors(self, state: LearnerState) -> dict[str, Tensor]:
        """The weights of the acting networks and the critics, and the chain's statistics."""
        spec, chain = self.policy_spec, self.task.batch_plan.chain
        prefixes = tuple(f"networks.{name}." for name in spec.networks | spec.critics)
        tensors = {name: each for name, each in state.tensors.items() if name.startswith(prefixes)}
        if spec.critics:
            units = self.task.algorithm.value_units(with_prefix_removed("networks.", state.tensors))
            units = units.divided_by(fitted_scale(chain.stages.values()))
            tensors[CRITIC_UNITS] = torch.tensor(units, dtype=torch.float64)
        return tensors | stats_to_tensors(chain.stats)

    def policy(self, state: LearnerState) -> Policy:
        return self.policy_spec.policy(self.policy_tensors(state))


def set_up(
    request: RunRequest, start: Start, budget: Budget, shows_progress: bool = False
) -> RunSetup:
    """Opens the data, builds the networks, and describes the run.

    `start` supplies what a resumed or warm-started run takes over from an earlier one.
    """
    algorithm, settings = request.algorithm, request.settings
    if algorithm.batch_size < budget.learners:
        raise UserError(
            f"A batch of {algorithm.batch_size} cannot be shared among {budget.learners} learners."
        )

    # Open the data.
    request.source.limit_to(budget, may_use_disk=not settings.stream)
    # The policy must act on what the environment gives, so prepared data shows its original schema.
    request = dataclasses.replace(request, source=baked.as_logged(request.source))
    request = start.request(request)
    consumer = TrainingData(request, start, spaces.declared_by(settings, request.source))
    data, survey = open_data(
        request.source, consumer, algorithm.batch_size, settings.stream, shows_progress
    )
    source, stats, chain = survey.source, survey.stats, data.plan.chain
    assert stats is not None
    held_out = load_held_out(source, data.plan, data.memory, data.holdout)
    algorithm = consumer.algorithm(survey)

    if settings.action_scale == "auto" and settings.env is not None:
        scale = agreeing.action_scale(source, stats, consumer.declared)
        settings = dataclasses.replace(settings, action_scale=scale)

    # Build the networks, for the shapes that the chain gives.
    normalized = settings.action_scale == "normalized"
    expected = spaces.expected_in_data(consumer.declared, normalized) | action_spaces(survey.labels)
    actions, env_spec = spaces.of_policy(
        data.plan, survey, settings, consumer.declared, expected, start
    )
    source.release()
    conditions = data.plan.sample_spec.conditions
    inputs = model_inputs(chain.output_specs, conditions)
    factory = NetworkFactory(request.model, inputs, actions, chain.chunk)
    rule = algorithm.action_rule(factory)
    networks = _build_networks(algorithm, factory, rule, settings.seed)

    # Describe the policy and the run, as checkpoints will hold them.
    texts = tuple(name for name, spec in chain.inputs.items() if spec.encoding == "text")
    reading = source.reading.of_observations()
    features = Features(reading, survey.labels, source.fill is not None, texts)
    policy_spec = PolicySpec.of(
        chain,
        factory,
        networks,
        rule,
        env_spec=env_spec,
        env=settings.env if isinstance(settings.env, str) else None,
        features=start.features(features),
        conditions=conditions,
        play=settings.played,
        critics={name: networks[name].recipe for name in algorithm.critics() if name in networks},
    )
    if settings.env is not None:
        spaces.check_shapes(consumer.declared, policy_spec.inputs, "obs", [*survey.labels, *texts])
    # A given `gamma` and the papers' forms do not look further ahead, whatever the data.
    usual = request.algorithm._discounted(discounting.Discounting())
    looks_further = algorithm.needs().get("gamma") != usual.needs().get("gamma")
    description = {
        "version": shapes.VERSION,
        "policy": policy_spec.to_json(factory, chain),
        "algorithm": serialization.describe(request.algorithm),
        "horizon": consumer.horizon(survey) if looks_further else discounting.USUAL_HORIZON,
        "connectors": list(map(base.describe, batch_planning.saved_connectors(algorithm, chain))),
        "settings": settings.to_json(),
        "data": _describe_data(source, stats),
    }

    state, notes, offline_steps = start.first_state(description, networks)
    if settings.online_steps and offline_steps is not None:
        settings = dataclasses.replace(settings, steps=max(settings.steps or 0, offline_steps))
        description["settings"] = settings.to_json()
    has_pictures = any(spec.is_image for spec in inputs.values())
    length = RunLength.of(settings, algorithm, stats.steps, has_pictures, held_out is not None)
    if looks_further:
        sampled = data.plan.sample_spec
        notes.append(
            f"Episodes earn more by lasting longer, so gamma is {sampled.gamma}, and n_step is "
            f"{sampled.n_step}"
        )
    if normalized:
        notes.append("The data's actions of ±1 stand for the environment's bounds")
    notes += [f"{each} Such actions are clipped to it." for each in stats.outside.values()]
    if length.rounds:
        notes.append(
            f"Making {length.rounds.first_step:,} updates on the log, and then playing "
            f"{length.rounds.steps:,} steps"
        )
    elif not settings.steps and not settings.max_seconds:
        notes.append(f"Making {length.last_step:,} updates, which suits the size of the data")
    for_play = batch_planning.for_play(data.plan, request.algorithm)
    task = LearnerTask(
        algorithm,
        networks,
        rule,
        data,
        settings.for_learners(),
        state,
        has_pictures,
        length,
        for_play,
    )
    trained_on = start.trained_on
    if stats.ordered:
        trained_on = EpisodeSketch.of(data.holdout.training_rows(stats.table), trained_on)
    summary = lines([*_summary(data, survey, actions, settings.played), *notes])
    return RunSetup(task, policy_spec, stats, held_out, trained_on, description, summary)


def _build_networks(
    algorithm: Algorithm, factory: NetworkFactory, rule: ActionRule, seed: int
) -> Any:
    with seeded(seed):
        networks = algorithm.networks(factory)
    policy = networks.get("policy")
    if not isinstance(policy, PolicyNetwork):
        raise UserError(
            f"{type(algorithm).__name__}.networks must include 'policy': make.policy()."
        )
    for name in rule.networks:
        if not isinstance(networks.get(name), Network):
            raise UserError(
                f"{type(algorithm).__name__} acts through {name!r}, so its networks must "
                "include that, made by make.policy(), make.value() or make.q()."
            )
    return nn.ModuleDict(networks)


def _describe_data(source: Source, stats: DatasetStats) -> dict[str, Any]:
    return {
        "description": source.description,
        "format": source.format,
        "episodes": stats.episodes,
        "steps": stats.steps,
        "reward_sum": float(stats.finite_returns.sum()),
        "read": saved_arguments(source.arguments),
        "options": source.options,
        "reading": source.reading.to_json(),
    }


def _summary(data: OpenData, survey: Survey, model_actions: Spaces, played: int) -> list[Any]:
    source, stats, chain = survey.source, survey.stats, data.plan.chain
    assert stats is not None
    described = {name: survey.labels.get(name, space) for name, space in model_actions.items()}
    actions = "; ".join(f"{name}: {text}" for name, text in described.items())
    if chain.chunk:
        actions += f", {chain.chunk} at a time, of which {played} are played"
    return [
        f"Data: {stats.episodes:,} episodes ({data.holdout.episodes} held out), {stats.steps:,} "
        f"steps, {source.format}; {data.memory}",
        *(f"  {line}" for line in [*source.reading.lines(), *survey.notes]),
        "Chain:",
        chain,
        f"The model gives {actions}",
    ]
