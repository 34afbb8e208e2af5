"""From what the user asked for to a job that learners can run."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import nn

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.connectors import base
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core import serialization
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces, spaces_from_json
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.envs import making
from offline_rl.evaluation.online import check_actions
from offline_rl.inference.policy_spec import PolicySpec
from offline_rl.loader import memory_plan as budgeting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import Holdout
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.stores import resident
from offline_rl.loader.stores.rank_reader import RankReader
from offline_rl.models.networks import NetworkFactory, PolicyNetwork
from offline_rl.training import batch_planning, checks, spaces
from offline_rl.training.request import RunRequest
from offline_rl.training.task import LearnerState, LearnerTask


@dataclasses.dataclass
class RunSetup:
    task: LearnerTask
    policy_spec: PolicySpec
    # What checkpoints say of the run: `policy`, `algorithm`, `connectors`, `settings` and `data`.
    description: dict[str, Any]
    summary: str
    memory: MemoryPlan
    holdout: Holdout
    arrays: EpisodeArrays | None = None
    held_out: EpisodeArrays | None = None

    def load(self, source: Source) -> None:
        batch_plan = self.task.batch_plan
        self.held_out = resident.load_held_out(source, batch_plan, self.memory, self.holdout)
        if self.memory.mode != "streamed":
            self.arrays = resident.load(source, batch_plan, self.memory, self.holdout)
        source.release()


def plan(
    run_request: RunRequest, resumed: Checkpoint | None, learners: int, shared: bool
) -> RunSetup:
    """A resumed run keeps its fitted statistics and its action space, even on new data."""
    source, settings = run_request.source, run_request.settings
    budget = budgeting.budget_bytes(settings.memory_budget)
    normalized = settings.action_scale == "normalized"
    block_bytes = budgeting.block_bytes(budget)
    if run_request.algorithm.batch_size < learners:
        raise UserError(
            f"A batch of {run_request.algorithm.batch_size} cannot be shared among {learners} "
            "learners."
        )
    declared = _declared_spaces(run_request)
    expected = spaces.expected_in_data(declared, normalized)

    # A first draft fails on a wrong chain before the data is read.
    draft = batch_planning.recipe_for(
        run_request, batch_planning.connectors_for(run_request, None), None, None
    )
    stats = checks.dataset_stats(source, draft.wanted | {"reward"}, expected, block_bytes)
    checks.refuse_bad_values(stats, draft)
    connectors = batch_planning.connectors_for(run_request, stats)
    batch_plan = batch_planning.recipe_for(
        run_request,
        connectors,
        stats,
        batch_planning.kept_stats(run_request, connectors, resumed) if resumed else {},
        block_bytes,
    )
    chain = batch_plan.chain

    data_actions = spaces.of_data(chain, stats, expected, normalized)
    checks.refuse_masked_actions(source, batch_plan, data_actions, block_bytes)
    actions = spaces.of_model(chain, data_actions)
    if resumed:
        actions = _keep_actions(spaces_from_json(resumed.manifest["policy"]["actions"]), actions)
    factory = NetworkFactory(run_request.model, model_inputs(chain.output_specs), actions)
    networks = _networks(run_request, factory)
    policy = networks["policy"]
    assert isinstance(policy, PolicyNetwork)
    env_id = settings.env if isinstance(settings.env, str) else None
    env_spec = spaces.env_spec(declared, data_actions, chain.inputs, normalized)
    if resumed and not expected:
        env_spec = dataclasses.replace(
            env_spec,
            actions=_keep_actions(
                spaces_from_json(resumed.manifest["policy"]["env_actions"]), data_actions
            ),
        )
    policy_spec = PolicySpec.of(chain, factory, policy.head.squashed, env_spec, env_id)
    if settings.env is not None:
        spaces.check_shapes(declared, policy_spec.inputs, "obs")

    size = None if settings.stream else stats.size
    memory = MemoryPlan.plan(
        batch_plan, source, size, budget, run_request.algorithm.batch_size, learners, 1 + shared
    )
    holdout = Holdout.of(stats, settings.holdout)
    shards = None
    if memory.mode == "streamed":
        shards = RankReader(
            source.parts,
            source.schema,
            source.engine.with_queue(memory.in_flight_bytes),
            batch_plan,
            memory,
            settings.seed,
            holdout,
        )
    has_pictures = any(spec.is_image for spec in factory.inputs.values())
    # Learners do not evaluate, so an environment's factory need not reach them.
    for_learners = dataclasses.replace(settings, env=settings.env and "")
    task = LearnerTask(
        run_request.algorithm,
        networks,
        batch_plan,
        for_learners,
        LearnerState(0, {}, [{}]),
        has_pictures,
        shards,
    )
    description = {
        "policy": policy_spec.to_json(factory),
        "algorithm": serialization.describe(run_request.algorithm),
        "connectors": [base.describe(connector) for connector in connectors],
        "settings": settings.to_json(),
        "data": _describe_data(source, stats),
    }
    return RunSetup(
        task,
        policy_spec,
        description,
        _summary(source, stats, holdout, batch_plan, factory, memory),
        memory,
        holdout,
    )


def _declared_spaces(run_request: RunRequest) -> Spaces:
    if run_request.settings.env is None:
        return run_request.source.spaces
    with making.create(run_request.settings.env) as env:
        declared = making.spaces_of(env)
    spaces.check_shapes(declared, run_request.source.schema.specs, "action")
    return declared


def _keep_actions(saved_spaces: Spaces, new: Spaces) -> Spaces:
    try:
        check_actions(new, saved_spaces)
    except UserError:
        # The comparison of the two descriptions reports it.
        return new
    return saved_spaces


def _networks(run_request: RunRequest, factory: NetworkFactory) -> nn.ModuleDict:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(run_request.settings.seed)
        networks = nn.ModuleDict(run_request.algorithm.networks(factory))
    if "policy" not in networks or not isinstance(networks["policy"], PolicyNetwork):
        raise UserError(
            f"{type(run_request.algorithm).__name__}.networks must include 'policy': make.policy()."
        )
    return networks


def _describe_data(source: Source, stats: DatasetStats) -> dict[str, Any]:
    counts = {
        "episodes": stats.episodes,
        "steps": stats.steps,
        "reward_sum": float(np.nansum(stats.table["return"])),
    }
    return {
        "description": source.description,
        "format": source.format,
        **counts,
        "read": source.arguments,
    }


def _summary(
    source: Source,
    stats: DatasetStats,
    holdout: Holdout,
    batch_plan: BatchPlan,
    factory: NetworkFactory,
    memory: MemoryPlan,
) -> str:
    held = int(holdout.marks(stats.table["id"], stats.table["length"], stats.ordered).sum())
    actions = ", ".join(f"{name}: {space}" for name, space in factory.actions.items())
    return (
        f"Data: {stats.episodes:,} episodes ({held} held out), {stats.steps:,} steps, "
        f"{source.format}; {memory}\nChain:\n{batch_plan.chain}\nThe model gives {actions}"
    )
