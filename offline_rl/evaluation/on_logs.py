"""Judges several policies on the same logged episodes, by the one estimator that suits them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from offline_rl.core.column_names import root
from offline_rl.core.errors import UserError
from offline_rl.core.progress import Progress
from offline_rl.data.opening import read
from offline_rl.data.source import Source
from offline_rl.evaluation import cautions, departures, fqe
from offline_rl.evaluation.behaviour import BehaviourModel
from offline_rl.evaluation.estimators import Logged
from offline_rl.evaluation.intervals import Sample
from offline_rl.evaluation.offline import has_returns, within_budget
from offline_rl.evaluation.ranking import Comparison
from offline_rl.evaluation.scoring import Scorer, Scores, is_discrete, score
from offline_rl.evaluation.transitions import Choices, Transitions
from offline_rl.inference.policy import Policy

# Below this, a few episodes carry an estimate, and its interval is too narrow.
_FEWEST_EFFECTIVE_EPISODES = 30
# The weights' mean should be 1. It is far less where the log lacks what the policy would do.
_LEAST_MEAN_WEIGHT = 0.5
_MOST_RARE_SHARE = 0.1


def compared(
    names: Sequence[str],
    policies: Sequence[Policy],
    source: Source,
    *,
    gamma: float,
    greedy: bool,
    fqe_updates: int | None,
    progress: bool,
) -> Comparison:
    """Estimates each return: doubly robust if the weights allow that, and otherwise by fitted Q."""
    if "reward" not in source.schema.specs:
        raise UserError(
            "Comparing on data needs its rewards. Name their column with --column reward=SOURCE, "
            "or compare in an environment with --env (env=)."
        )
    passes = []
    for name, policy in zip(names, policies, strict=True):
        own = _with_columns_of(policy, name, source)
        try:
            scorer = Scorer(policy, own, greedy=greedy, for_models=True, may_lack_actions=True)
        except UserError as error:
            raise type(error)(f"{name}: {error}") from error
        passes.append(score(scorer, own, progress, len(policies)))
    # The memory budget may have left each policy another share of the episodes.
    share = min(each.share for each in passes)
    passes = [each.sampled(share) for each in passes]
    scored = passes[0]
    by_policy = [each.scores for each in passes]
    if not all(np.array_equal(each.table["length"], scored.table["length"]) for each in passes):
        raise UserError(
            "The policies read other columns, and find other episodes in them. Repair the bad "
            "records that are skipped, or compare in an environment with --env (env=)."
        )
    if not has_returns(source, scored):
        raise UserError(
            "Comparing on data needs whole episodes, and these are single transitions with no time "
            "order. Compare in an environment with --env (env=)."
        )
    data = Transitions(by_policy, gamma)
    choices = [Choices.of(scores) for scores in by_policy]
    models = _behaviour_models(data, policies, choices, progress)
    weighted = [
        _weighted(data, scores, model, is_discrete(policy._actor.network.head))
        for policy, scores, model in zip(policies, by_policy, models, strict=True)
    ]
    usable = [each for each in weighted if each is not None and _has_enough_weight(each)]

    updates = fqe_updates or fqe.usual_updates(data)
    all_usable = len(usable) == len(policies)
    result = _estimated(data, choices, usable if all_usable else None, updates, progress)
    result.can_tell = result.episodes >= cautions.FEWEST_EPISODES
    result.warnings = [
        *scored.warnings,
        *cautions.few_episodes(result.episodes, data.steps),
        *cautions.short_fit(data, updates),
    ]
    if result.method == "doubly robust" and "logged_log_prob" not in by_policy[0].steps:
        result.warnings.append(cautions.FITTED_BEHAVIOUR)
    result.departures = []
    for index, (name, policy) in enumerate(zip(names, policies, strict=True)):
        logged, drawn = choices[index]
        chosen = drawn[:, 0]
        is_rare = models[index].is_rare(chosen)
        result.departures.append(
            departures.describe(policy, logged.numpy(), chosen.numpy(), is_rare)
        )
        result.warnings += cautions.trained_on(name, policy, passes[index].table)
        if is_rare.mean() > _MOST_RARE_SHARE:
            result.warnings.append(
                f"In {is_rare.mean():.0%} of the steps, {name} takes an action that the data "
                "seldom shows there. Its estimate rests on guesses, which its interval leaves out."
            )
    return result


def _with_columns_of(policy: Policy, name: str, source: Source) -> Source:
    """The data, read again if the policy observes other columns of it than it was read with."""
    wanted = policy._features.reading.roles
    reading = source.reading
    has = {*reading.extras, *(column for columns in reading.roles.values() for column in columns)}
    has_all = all(has.issuperset(columns) for columns in wanted.values())
    if not wanted or not has_all or wanted == reading.of_observations().roles:
        return source
    if source.arguments is None or "path" not in source.arguments:
        raise UserError(
            f"{name} observes {dict(wanted)}, and this data was read with other columns. To have "
            "it read for each policy, give a Dataset that comes straight from files."
        )
    own = policy._provenance.read_options()
    columns = {
        ours: theirs for ours, theirs in source.arguments["columns"].items() if root(ours) != "obs"
    }
    for ours, theirs in wanted.items():
        columns[ours] = list(theirs) if len(theirs) > 1 else theirs[0]
    observed = {column for theirs in wanted.values() for column in theirs}
    dropped = {each for theirs in reading.of_observations().roles.values() for each in theirs}
    kinds = {column: kind for column, kind in source.kinds.items() if column not in dropped}
    kinds |= {column: kind for column, kind in own.get("kinds", {}).items() if column in observed}
    changes: dict[str, Any] = {"columns": columns, "kinds": kinds, "fill": own.get("fill")}
    return within_budget(read(**source.arguments | changes), source.budget.nbytes)


def _behaviour_models(
    data: Transitions, policies: Sequence[Policy], choices: Sequence[Choices], progress: bool
) -> list[BehaviourModel]:
    """A behaviour model for each policy. Policies that encode actions alike share one."""
    models: list[BehaviourModel] = []
    for policy, (logged, _) in zip(policies, choices, strict=True):
        model = next((each for each in models if torch.equal(each.logged, logged)), None)
        if model is None:
            model = BehaviourModel(data, logged, policy._actor.network.head.actions, progress)
        models.append(model)
    return models


def _weighted(
    data: Transitions, scores: Scores, model: BehaviourModel, may_use_model: bool
) -> Logged | None:
    """The episodes with a policy's importance ratios, if it has any."""
    logged = scores.steps.get("logged_log_prob", model.logged_log_probs if may_use_model else None)
    if logged is None or "log_prob" not in scores.steps:
        return None
    return data.logged(scores.steps["log_prob"] - logged)


def _has_enough_weight(logged: Logged) -> bool:
    is_spread = logged.effective_episodes >= _FEWEST_EFFECTIVE_EPISODES
    return is_spread and bool(np.mean(logged.final_weights) >= _LEAST_MEAN_WEIGHT)


def _estimated(
    data: Transitions,
    choices: Sequence[Choices],
    weighted: Sequence[Logged] | None,
    updates: int,
    progress: bool,
) -> Comparison:
    samples = []
    with Progress("Fitting Q", "update", updates * len(choices), progress) as bar:
        for index, own in enumerate(choices):
            critic = fqe.FittedQ(data, own, updates, bar)
            if weighted:
                samples.append(Sample(weighted[index].doubly_robust_returns(*critic.per_step())))
            else:
                samples.append(critic.sample())
    returns = data.logged().returns
    what = f"The return at a discount of {data.gamma:g}, for as long as the log follows an episode"
    if data.horizon.longest == 1:
        what = "The reward of one decision"
    if weighted:
        how = f"a doubly robust estimate from {len(returns):,} episodes, with 95% intervals"
        return Comparison(
            "doubly robust", f"{what}: {how}.", len(returns), samples, Sample(returns)
        )
    how = (
        f"a fitted Q estimate from {len(returns):,} episodes. Its intervals show how refits on "
        "other episodes vary, and not an error that all refits share"
    )
    by_member = data.halves.means(returns)
    logged = Sample(by_member - by_member.mean() + returns.mean(), are_refits=True)
    return Comparison("fitted Q", f"{what}: {how}.", len(returns), samples, logged)
