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
from offline_rl.core.episode_arrays import Store
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces, spaces_from_json
from offline_rl.data.source import Source
from offline_rl.data.stats import Survey
from offline_rl.envs import making
from offline_rl.evaluation.online import check_actions
from offline_rl.inference.policy_spec import Design
from offline_rl.loader import memory_plan as budgeting
from offline_rl.loader.batch_plan import Recipe
from offline_rl.loader.holdout import Holdout
from offline_rl.loader.memory_plan import Memory
from offline_rl.loader.stores import resident
from offline_rl.loader.stores.rank_reader import Shards
from offline_rl.models.networks import Blueprint, PolicyNetwork
from offline_rl.training import batch_planning, checks, spaces
from offline_rl.training.request import Wish
from offline_rl.training.task import Job, State


@dataclasses.dataclass
class Plan:
    job: Job
    design: Design
    # What checkpoints say of the run: `policy`, `algorithm`, `connectors`, `settings` and `data`.
    description: dict[str, Any]
    summary: str
    memory: Memory
    holdout: Holdout
    store: Store | None = None
    held_out: Store | None = None

    def load(self, source: Source) -> None:
        recipe = self.job.recipe
        self.held_out = resident.load_held_out(source, recipe, self.memory, self.holdout)
        if self.memory.mode != "streamed":
            self.store = resident.load(source, recipe, self.memory, self.holdout)
        source.release()


def plan(wish: Wish, resumed: Checkpoint | None, learners: int, shared: bool) -> Plan:
    """A resumed run keeps its fitted statistics and its action space, even on new data."""
    source, settings = wish.source, wish.settings
    budget = budgeting.budget_bytes(settings.memory_budget)
    normalized = settings.action_scale == "normalized"
    block_bytes = budgeting.block_bytes(budget)
    if wish.algorithm.batch_size < learners:
        raise UserError(
            f"A batch of {wish.algorithm.batch_size} cannot be shared among {learners} learners."
        )
    declared = _declared_spaces(wish)
    expected = spaces.expected_in_data(declared, normalized)

    # A first draft fails on a wrong chain before the data is read.
    draft = batch_planning.recipe_for(wish, batch_planning.connectors_for(wish, None), None, None)
    survey = checks.survey(source, draft.wanted | {"reward"}, expected, block_bytes)
    checks.refuse_bad_values(survey, draft)
    connectors = batch_planning.connectors_for(wish, survey)
    recipe = batch_planning.recipe_for(
        wish,
        connectors,
        survey,
        batch_planning.kept_stats(wish, connectors, resumed) if resumed else {},
        block_bytes,
    )
    chain = recipe.chain

    data_actions = spaces.of_data(chain, survey, expected, normalized)
    checks.refuse_masked_actions(source, recipe, data_actions, block_bytes)
    actions = spaces.of_model(chain, data_actions)
    if resumed:
        actions = _keep_actions(spaces_from_json(resumed.manifest["policy"]["actions"]), actions)
    blueprint = Blueprint(wish.model, model_inputs(chain.output_specs), actions)
    networks = _networks(wish, blueprint)
    policy = networks["policy"]
    assert isinstance(policy, PolicyNetwork)
    env_id = settings.env if isinstance(settings.env, str) else None
    interface = spaces.interface(declared, data_actions, chain.inputs, normalized)
    if resumed and not expected:
        interface = dataclasses.replace(
            interface,
            actions=_keep_actions(
                spaces_from_json(resumed.manifest["policy"]["env_actions"]), data_actions
            ),
        )
    design = Design.of(chain, blueprint, policy.head.squashed, interface, env_id)
    if settings.env is not None:
        spaces.check_shapes(declared, design.inputs, "obs")

    size = None if settings.stream else survey.size
    memory = Memory.plan(
        recipe, source, size, budget, wish.algorithm.batch_size, learners, 1 + shared
    )
    holdout = Holdout.of(survey, settings.holdout)
    shards = None
    if memory.mode == "streamed":
        shards = Shards(
            source.parts,
            source.form,
            source.engine.within(memory.in_flight_bytes),
            recipe,
            memory,
            settings.seed,
            holdout,
        )
    has_pictures = any(spec.is_image for spec in blueprint.inputs.values())
    # Learners do not evaluate, so an environment's factory need not reach them.
    for_learners = dataclasses.replace(settings, env=settings.env and "")
    job = Job(
        wish.algorithm, networks, recipe, for_learners, State(0, {}, [{}]), has_pictures, shards
    )
    description = {
        "policy": design.to_json(blueprint),
        "algorithm": serialization.describe(wish.algorithm),
        "connectors": [base.describe(connector) for connector in connectors],
        "settings": settings.to_json(),
        "data": _describe_data(source, survey),
    }
    return Plan(
        job,
        design,
        description,
        _summary(source, survey, holdout, recipe, blueprint, memory),
        memory,
        holdout,
    )


def _declared_spaces(wish: Wish) -> Spaces:
    if wish.settings.env is None:
        return wish.source.spaces
    with making.create(wish.settings.env) as env:
        declared = making.spaces_of(env)
    spaces.check_shapes(declared, wish.source.form.specs, "action")
    return declared


def _keep_actions(saved_spaces: Spaces, new: Spaces) -> Spaces:
    try:
        check_actions(new, saved_spaces)
    except UserError:
        # The comparison of the two descriptions reports it.
        return new
    return saved_spaces


def _networks(wish: Wish, blueprint: Blueprint) -> nn.ModuleDict:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(wish.settings.seed)
        networks = nn.ModuleDict(wish.algorithm.networks(blueprint))
    if "policy" not in networks or not isinstance(networks["policy"], PolicyNetwork):
        raise UserError(
            f"{type(wish.algorithm).__name__}.networks must include 'policy': make.policy()."
        )
    return networks


def _describe_data(source: Source, survey: Survey) -> dict[str, Any]:
    counts = {
        "episodes": survey.episodes,
        "steps": survey.steps,
        "reward_sum": float(np.nansum(survey.table["return"])),
    }
    return {
        "description": source.description,
        "format": source.format,
        **counts,
        "read": source.arguments,
    }


def _summary(
    source: Source,
    survey: Survey,
    holdout: Holdout,
    recipe: Recipe,
    blueprint: Blueprint,
    memory: Memory,
) -> str:
    held = int(holdout.marks(survey.table["id"], survey.table["length"], survey.ordered).sum())
    actions = ", ".join(f"{name}: {space}" for name, space in blueprint.actions.items())
    return (
        f"Data: {survey.episodes:,} episodes ({held} held out), {survey.steps:,} steps, "
        f"{source.format}; {memory}\nChain:\n{recipe.chain}\nThe model gives {actions}"
    )
