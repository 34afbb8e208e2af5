"""`RunSetup`: checks the data, fits the chain and builds the networks, ready for the learners."""

import dataclasses
from typing import Any

import numpy as np
from torch import Tensor, nn

from offline_rl.checkpoints import shapes
from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.connectors import base
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core import column_names, serialization
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import UserError
from offline_rl.core.memory import budget_bytes
from offline_rl.core.specs import Spaces, spaces_from_json
from offline_rl.core.terminal import lines
from offline_rl.data import labels
from offline_rl.data.sketch import EpisodeSketch
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.envs import making
from offline_rl.inference.actor import EnvSpec
from offline_rl.inference.policy import Policy
from offline_rl.inference.policy_spec import PolicySpec, stats_to_tensors
from offline_rl.loader.holdout import Holdout
from offline_rl.loader.memory_plan import MemoryPlan, Room
from offline_rl.loader.preparing import baked, staging
from offline_rl.loader.stores.loading import load_held_out, load_resident
from offline_rl.models.networks import Network, NetworkFactory, PolicyNetwork
from offline_rl.seeding import seeded
from offline_rl.training import batch_planning, checks, endings, labelling, resuming, spaces
from offline_rl.training.request import RunRequest, saved_arguments
from offline_rl.training.task import LearnerData, LearnerState, LearnerTask
from offline_rl.training.warm_start import WarmStart


@dataclasses.dataclass
class RunSetup:
    """What the learners get, and what the monitor needs to save and evaluate their work."""

    task: LearnerTask
    policy_spec: PolicySpec
    # What checkpoints and `config.json` say of the run.
    description: dict[str, Any]
    # For the terminal.
    summary: str
    # Recognises the training episodes in other data. None for transitions with no time order.
    trained_on: EpisodeSketch | None
    # Set by `load_data`. Only resident data has `arrays`.
    arrays: EpisodeArrays | None = None
    held_out: EpisodeArrays | None = None

    def load_data(self) -> None:
        source, memory, holdout, _ = self.task.data
        assert source is not None
        plan = self.task.batch_plan
        self.held_out = load_held_out(source, plan, memory, holdout)
        if memory.mode == "resident":
            self.arrays = load_resident(source, plan, memory, holdout)
        source.release()
        # The task is copied to the learners, which need only what they read themselves.
        kept = None if memory.mode == "resident" else source.detached()
        self.task = dataclasses.replace(self.task, data=self.task.data._replace(source=kept))

    def start_from(self, start: resuming.Start) -> None:
        self.task = dataclasses.replace(self.task, start=start.state)
        self.summary = lines([self.summary, *start.notes])

    def policy_tensors(self, state: LearnerState) -> dict[str, Tensor]:
        """All that acting needs: the policy's weights and the chain's statistics."""
        prefixes = tuple(f"networks.{name}." for name in self.policy_spec.networks)
        names = [name for name in state.tensors if name.startswith(prefixes)]
        weights = {name: state.tensors[name] for name in names}
        return weights | stats_to_tensors(self.task.batch_plan.chain.stats)

    def policy(self, state: LearnerState) -> Policy:
        return self.policy_spec.policy(self.policy_tensors(state))


def set_up(
    request: RunRequest,
    resumed: Checkpoint | None = None,
    warm: WarmStart | None = None,
    room: Room | None = None,
    shows_progress: bool = False,
) -> RunSetup:
    """Reads and checks the data, fits the chain and builds the networks.

    A resumed run keeps its fitted statistics and its action space, even on new data.
    """
    settings = request.settings
    batch_size = request.algorithm.batch_size
    room = room or Room(budget_bytes(settings.memory_budget))
    if batch_size < room.learners:
        raise UserError(f"A batch of {batch_size} cannot be shared among {room.learners} learners.")

    # Read the data, once.
    staging.allow(request.source, room.budget, settings.stream)
    request = dataclasses.replace(request, source=baked.as_logged(request.source))
    if warm:
        request = warm.with_chain(request)
    normalized = settings.action_scale == "normalized"
    declared = _declared_spaces(request)
    expected = spaces.expected_in_data(declared, normalized)
    draft_plan = batch_planning.draft_plan(labelling.draft(request, resumed))
    as_read, is_streamed = staging.staged(
        request.source, draft_plan, room, settings.stream, shows_progress
    )
    request = dataclasses.replace(request, source=as_read)

    # Check it.
    stats = checks.checked_stats(as_read, draft_plan, expected)
    found_labels = labelling.vocabularies(request, resumed, stats, declared)
    if warm:
        found_labels = warm.labels(found_labels)
    notes = labelling.notes(found_labels, stats)
    holdout = Holdout.choose(as_read, stats, found_labels, settings.holdout)
    trained_on = EpisodeSketch.of(holdout.training_rows(stats.table)) if stats.ordered else None

    # Replace labels with their codes.
    request = labelling.coded(request, resumed, found_labels, holdout)
    if request.source is not as_read:
        expected |= labels.action_spaces(request.labels)
        coded_stats = checks.stats_of(request.source, draft_plan, expected)
        # The counts stay those of all that was read, though a held-out episode may be dropped.
        stats = dataclasses.replace(coded_stats, table=stats.table)

    if "reward" in draft_plan.wanted and endings.rewards_are_outcomes(stats):
        request = dataclasses.replace(request, source=endings.with_terminal_ends(request.source))
        notes.append(endings.NOTE)
    source = request.source

    # Fit the chain.
    connectors = batch_planning.connectors_for(request, stats)
    known_stats = resuming.kept_stats(resumed, source.schema.specs, connectors) if resumed else {}
    if warm:
        known_stats = warm.stats(connectors, source, stats)
    plan = batch_planning.fitted_plan(
        request,
        connectors,
        stats,
        holdout,
        known_stats,
    )
    chain = plan.chain

    # Build the networks.
    data_actions = spaces.of_data(chain, stats, expected, normalized, settings.action_space)
    checks.refuse_masked_actions(source, plan, data_actions)
    model_actions = spaces.of_model(chain, data_actions, source)
    env_spec = spaces.env_spec(declared, data_actions, chain.inputs, normalized)
    if resumed:
        model_actions, env_spec = _keep_saved_actions(resumed, model_actions, env_spec, expected)
    if warm:
        is_fixed = bool(expected) or "action_mask" in chain.outputs
        model_actions = warm.actions(model_actions, "actions", is_fixed)
        if not expected:
            env_actions = warm.actions(env_spec.actions, "env_actions", is_fixed)
            env_spec = dataclasses.replace(env_spec, actions=env_actions)
    allowed = None if expected else spaces.logged_choices(chain, stats, model_actions)
    earlier = warm.checkpoint if warm else resumed
    env_spec = dataclasses.replace(env_spec, allowed=_with_saved_choices(allowed, earlier))
    inputs = model_inputs(chain.output_specs, plan.sample_spec.conditions)
    factory = NetworkFactory(request.model, inputs, model_actions, chain.chunk)
    networks = _build_networks(request, factory)
    policy_spec = PolicySpec.of(
        chain,
        factory,
        networks,
        request.algorithm.action_rule(),
        env_spec=env_spec,
        env=settings.env if isinstance(settings.env, str) else None,
        features=labelling.features_of(request, resumed),
        conditions=plan.sample_spec.conditions,
        play=settings.played,
    )
    if settings.env is not None:
        spaces.check_shapes(declared, policy_spec.inputs, "obs", labelled=request.labels)

    memory = MemoryPlan.choose(plan, source, None if is_streamed else stats.size, room, batch_size)
    has_pictures = any(spec.is_image for spec in factory.inputs.values())
    task = LearnerTask(
        request.algorithm,
        networks,
        plan,
        settings.for_learners(),
        LearnerState(),
        has_pictures,
        LearnerData(source, memory, holdout),
    )
    description = {
        "version": shapes.VERSION,
        "policy": policy_spec.to_json(factory, chain),
        "algorithm": serialization.describe(request.algorithm),
        "connectors": [base.describe(connector) for connector in connectors],
        "settings": settings.to_json(),
        "data": _describe_data(source, stats),
    }
    summary = _summary(request, stats, holdout, memory, chain, model_actions, notes)
    setup = RunSetup(task, policy_spec, description, summary, trained_on)
    if resumed:
        setup.start_from(resuming.resume(resumed, description, networks))
    elif warm:
        setup.start_from(warm.weights(networks))
    return setup


def _declared_spaces(request: RunRequest) -> Spaces:
    """The environment's spaces, or else those that the data stores."""
    stored = request.source.spaces
    if request.settings.action_space != "auto":
        return {name: stored[name] for name in column_names.under("obs", stored)}
    if request.settings.env is None:
        return stored
    with making.create(request.settings.env) as env:
        declared = making.spaces_of(env)
    spaces.check_shapes(declared, request.source.schema.specs, "action")
    return declared


def _keep_saved_actions(
    resumed: Checkpoint, model_actions: Spaces, env_spec: EnvSpec, expected: Spaces
) -> tuple[Spaces, EnvSpec]:
    saved = resumed.manifest["policy"]
    model_actions = spaces.saved_if_compatible(spaces_from_json(saved["actions"]), model_actions)
    if not expected:
        saved_actions = spaces_from_json(saved["env_actions"])
        env_actions = spaces.saved_if_compatible(saved_actions, env_spec.actions)
        env_spec = dataclasses.replace(env_spec, actions=env_actions)
    return model_actions, env_spec


def _with_saved_choices(
    allowed: tuple[bool, ...] | None, resumed: Checkpoint | None
) -> tuple[bool, ...] | None:
    """A policy may still take the actions that only its earlier data had."""
    if resumed is None or allowed is None:
        return allowed
    saved = resumed.manifest["policy"].get("allowed_actions")
    if not saved or len(saved) != len(allowed):
        return None
    return tuple(np.logical_or(saved, allowed).tolist())


def _build_networks(request: RunRequest, factory: NetworkFactory) -> Any:
    with seeded(request.settings.seed):
        networks = request.algorithm.networks(factory)
    policy = networks.get("policy")
    if not isinstance(policy, PolicyNetwork):
        raise UserError(
            f"{type(request.algorithm).__name__}.networks must include 'policy': make.policy()."
        )
    for name in request.algorithm.action_rule().networks:
        if not isinstance(networks.get(name), Network):
            raise UserError(
                f"{type(request.algorithm).__name__} acts through {name!r}, so its networks must "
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


def _summary(
    request: RunRequest,
    stats: DatasetStats,
    holdout: Holdout,
    memory: MemoryPlan,
    chain: Chain,
    model_actions: Spaces,
    notes: list[str],
) -> str:
    source = request.source
    described = {name: request.labels.get(name, space) for name, space in model_actions.items()}
    actions = "; ".join(f"{name}: {text}" for name, text in described.items())
    if chain.chunk:
        actions += f", {chain.chunk} at a time, of which {request.settings.played} are played"
    summary = [
        f"Data: {stats.episodes:,} episodes ({holdout.episodes} held out), {stats.steps:,} steps, "
        f"{source.format}; {memory}",
        *(f"  {line}" for line in [*source.reading.lines(), *notes]),
        "Chain:",
        chain,
        f"The model gives {actions}",
    ]
    return lines(summary)
