"""From what the user asked for to a job that learners can run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from offline_rl import paths, saved
from offline_rl.acting import acting_stages
from offline_rl.algorithms.base import Algorithm
from offline_rl.checkpoints.design import Design, stats_from
from offline_rl.checkpoints.files import Checkpoint
from offline_rl.connectors import base, defaults
from offline_rl.connectors.base import Connector, Stats
from offline_rl.connectors.building import build
from offline_rl.connectors.chain import Chain
from offline_rl.connectors.memory import StateColumns
from offline_rl.connectors.returns import DiscountToLastObs, ReturnsToLastObs
from offline_rl.connectors.stage import model_inputs
from offline_rl.envs import making
from offline_rl.errors import UserError
from offline_rl.evaluation.online import check_actions
from offline_rl.feeding import fitting, resident
from offline_rl.feeding import memory as budgeting
from offline_rl.feeding.holdout import Holdout
from offline_rl.feeding.memory import Memory
from offline_rl.feeding.recipe import Recipe
from offline_rl.feeding.shards import Shards
from offline_rl.io.source import Source
from offline_rl.io.survey import Survey
from offline_rl.models.config import Model
from offline_rl.models.networks import Blueprint, PolicyNetwork
from offline_rl.sampling import Sampling
from offline_rl.specs import Spaces, spaces_from_json
from offline_rl.store import Store
from offline_rl.training import checks, spaces
from offline_rl.training.job import Job, State
from offline_rl.training.settings import Settings

_USUAL_SEQ_LEN = 32


@dataclasses.dataclass(frozen=True)
class Wish:
    """A run as the user describes it."""

    algorithm: Algorithm
    source: Source
    # None is the usual chain for the data.
    connectors: Sequence[Any] | None
    model: Model
    settings: Settings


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
    budget, normalized = (
        budgeting.budget_bytes(settings.memory_budget),
        settings.action_scale == "normalized",
    )
    block_bytes = budgeting.block_bytes(budget)
    if wish.algorithm.batch_size < learners:
        raise UserError(
            f"A batch of {wish.algorithm.batch_size} cannot be shared among {learners} learners."
        )
    declared = _declared_spaces(wish)
    expected = spaces.expected_in_data(declared, normalized)

    # A first draft fails on a wrong chain before the data is read.
    draft = _recipe(wish, _connectors(wish, None), None, None)
    survey = checks.survey(source, draft.wanted | {"reward"}, expected, block_bytes)
    checks.refuse_bad_values(survey, draft)
    connectors = _connectors(wish, survey)
    recipe = _recipe(
        wish,
        connectors,
        survey,
        _kept_stats(wish, connectors, resumed) if resumed else {},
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

    memory = Memory.plan(
        recipe, None if settings.stream else survey.size, budget, learners, 1 + shared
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
        "algorithm": saved.describe(wish.algorithm),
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


def _connectors(wish: Wish, survey: Survey | None) -> list[Connector]:
    specs = wish.source.form.specs
    if not isinstance(wish.connectors, Sequence | None):
        raise UserError(f"connectors must be a list, but is {wish.connectors!r}.")
    listed = (
        defaults.usual_chain(specs, survey.ranges if survey else {})
        if wish.connectors is None
        else wish.connectors
    )
    connectors = defaults.with_action_mask([base.as_connector(item) for item in listed], specs)
    for index, connector in enumerate(connectors):
        if isinstance(connector, StateColumns):
            connectors[index] = dataclasses.replace(connector, size=wish.model._state_size or None)
        base.describe(connector)
    return connectors


def _recipe(
    wish: Wish, connectors: list[Connector], survey: Survey | None, stats: Any, block_bytes: int = 0
) -> Recipe:
    """With no `stats`, nothing is fitted."""
    source, name, needs = wish.source, type(wish.algorithm).__name__, wish.algorithm.needs()
    columns = [
        "obs",
        "action",
        "prev_action",
        "prev_reward",
        "state_in",
        "next_state_in",
        "action_mask",
    ]
    asked, gamma = list(needs.get("columns", ())), needs.get("gamma", 0.99)
    written = {c.writes for c in connectors}
    if "reward" in asked and "reward" not in {*source.form.specs, *written}:
        raise UserError(
            f"{name} needs rewards, and this data has none. Name their column with "
            "--column reward=SOURCE, or train BC, which needs none."
        )
    if needs.get("returns"):
        if not source.form.ordered:
            raise UserError(
                f"{name} computes returns over whole episodes, but this data is single "
                "transitions with no time order. Train on one-step advantages with --advantage "
                "td (advantage='td')."
            )
        connectors = [*connectors, ReturnsToLastObs(gamma), DiscountToLastObs(gamma)]
        asked += ["returns", "last_discount"]
    make = functools.partial(build, connectors, source.form.specs, samples=source.sample.columns)
    chain = (
        make() if stats is None else fitting.fitted_chain(connectors, source, stats, block_bytes)
    )
    present = {paths.root(column) for column in chain.outputs}
    recipe = Recipe(
        chain, [*(c for c in columns if c in present), *asked], _sampling(wish, needs, survey)
    )
    recipe.check(source.form)
    acting_stages(chain, model_inputs(chain.output_specs))
    _check_state(chain, wish.model)
    return recipe


def _sampling(wish: Wish, needs: dict[str, Any], survey: Survey | None) -> Sampling:
    seq_len, burn_in = wish.settings.seq_len, wish.settings.burn_in
    longest = int(survey.table["length"].max()) if survey else _USUAL_SEQ_LEN
    if wish.model.memory:
        seq_len = seq_len or min(longest, _USUAL_SEQ_LEN)
        burn_in = (
            min(seq_len // 2, max(0, longest - seq_len) * seq_len) if burn_in is None else burn_in
        )
    bootstraps = bool(needs.get("returns") and survey and not survey.table["terminated"].all())
    return Sampling(
        needs.get("n_step"), needs.get("gamma", 0.99), seq_len, burn_in or 0, last_obs=bootstraps
    )


def _check_state(chain: Chain, model: Model) -> None:
    state = chain.output_specs.get("state_in")
    if (
        state is not None
        and "state_in" not in chain.inputs.keys() & chain.outputs.values()
        and state.shape != (model._state_size,)
    ):
        raise UserError(
            f"The recorded state has shape {list(state.shape)}, but the model's has "
            f"{model._state_size} numbers. Give the model the recorder's memory and memory_size, "
            "or drop recorded=True."
        )


def _kept_stats(wish: Wish, connectors: list[Connector], resumed: Checkpoint) -> dict[str, Stats]:
    """None, if the chain or its input has changed. Comparing the descriptions then reports that."""
    before, specs = resumed.manifest["policy"], wish.source.form.specs
    for name, spec in before["inputs"].items():
        if name not in specs or not (
            specs[name].encoding or list(specs[name].shape) == spec["shape"]
        ):
            return {}
    for old, new in zip(before["connectors"], connectors, strict=False):
        if old and not old["decodes"] and old != base.describe(new) | {"decodes": False}:
            return {}
    return stats_from(resumed.tensors["policy"])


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
        "reward_sum": float(survey.table["return"].sum()),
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
