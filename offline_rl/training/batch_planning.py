"""The chain and the sampling that an algorithm and a model call for."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.connectors import base
from offline_rl.connectors.base import Connector, Stats
from offline_rl.connectors.builtin import defaults
from offline_rl.connectors.builtin.history import StateColumns
from offline_rl.connectors.builtin.returns import DiscountToLastObs, ReturnsToLastObs
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.data.stats import Survey
from offline_rl.inference.actor import acting_stages
from offline_rl.inference.policy_spec import stats_from
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import Recipe
from offline_rl.loader.samplers import Sampling
from offline_rl.models.config import Model
from offline_rl.training.request import Wish

_USUAL_SEQ_LEN = 32
_USUAL_COLUMNS = ("obs", "action", "prev_action", "prev_reward", "state_in", "action_mask")


def connectors_for(wish: Wish, survey: Survey | None) -> list[Connector]:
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


def recipe_for(
    wish: Wish,
    connectors: list[Connector],
    survey: Survey | None,
    stats: dict[str, Stats] | None,
    block_bytes: int = 0,
) -> Recipe:
    """With no `stats`, nothing is fitted."""
    source, name, needs = wish.source, type(wish.algorithm).__name__, wish.algorithm.needs()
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
    present = {column_names.root(column) for column in chain.outputs}
    recipe = Recipe(
        chain,
        [*(c for c in _USUAL_COLUMNS if c in present), *asked],
        _sampling(wish, needs, survey),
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
        if burn_in is None and longest > seq_len:
            burn_in = seq_len // 2
    bootstraps = bool(needs.get("returns") and survey and not survey.table["terminated"].all())
    return Sampling(
        needs.get("n_step"), needs.get("gamma", 0.99), seq_len, burn_in or 0, last_obs=bootstraps
    )


def _check_state(chain: Chain, model: Model) -> None:
    state = chain.output_specs.get("state_in")
    if state is not None and state.shape != (model._state_size,):
        raise UserError(
            f"The recorded state has shape {list(state.shape)}, but the model's has "
            f"{model._state_size} numbers. Give the model the recorder's memory and memory_size, "
            "or drop recorded=True."
        )


def kept_stats(wish: Wish, connectors: list[Connector], resumed: Checkpoint) -> dict[str, Stats]:
    """Nothing, if the chain or its input has changed. Resuming then reports the change."""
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
