"""`judge`: runs off-policy evaluation on logged data, for one policy or several."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array
from offline_rl.data.questions import EVERY_DOUBT
from offline_rl.data.source import Source
from offline_rl.data.tables import roles
from offline_rl.evaluation import departures, encoding, scoring, segments, sources, support
from offline_rl.evaluation.deciding import FunctionDecider, PolicyDecider
from offline_rl.evaluation.estimating import Estimates, estimate_all
from offline_rl.evaluation.intervals import Estimate
from offline_rl.evaluation.log import Actions, Decisions, Log
from offline_rl.evaluation.players import Player
from offline_rl.evaluation.scoring import Decider, Scores
from offline_rl.inference.policy import Policy

# With no known space, a whole-number action is continuous if it has more values than this.
_MOST_CHOICES = 256
_MASKS = ("action_mask", "obs/action_mask")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to judge. `compare` and `evaluate_offline` explain these."""

    gamma: float = 1.0
    greedy: bool = True
    fqe_updates: int | None = None
    fits_behaviour: bool = True
    by: str | None = None
    ignore: Sequence[str] = ()
    progress: bool = False
    # Whether a logged action label that a policy never saw is allowed, and not an error.
    may_lack_actions: bool = True
    # The players come in pairs that trained on opposite halves of this data. Each pair is judged as
    # one policy, in each episode by the member that did not train on it.
    cross_fitted: bool = False


@dataclasses.dataclass
class Judged:
    """The results on one set of episodes. Its estimates and `logged` allow paired differences."""

    # The mean return of all the episodes, and the least and the most that one could earn.
    logged: Estimate
    bounds: tuple[float, float]
    # How many episodes the policies were judged on, and the steps of the longest.
    episodes: int
    longest: int
    # For each policy.
    estimates: list[Estimates]
    distances: list[float]
    departures: list[dict[str, Any]]


@dataclasses.dataclass
class Judgement:
    # None if the data has no whole episodes with rewards.
    overall: Judged | None
    # For each player: `nll`, `accuracy` or `mse`, where it has them.
    fits: list[dict[str, float]]
    steps: int
    segments: dict[str, Judged] = dataclasses.field(default_factory=dict)
    # Sentences for the user, such as which episodes were left out.
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


def judge(
    names: Sequence[str], players: Sequence[Player], source: Source, options: Options
) -> Judgement:
    """Runs the players over the data, and estimates the return of each."""
    source.stop_if_in_doubt(EVERY_DOUBT[:3] if "reward" in source.schema.specs else ["steps"])
    scores, fits = _scored(names, players, source, options)
    result = Judgement(None, fits, int(scores.episodes["length"].sum()))
    is_whole = source.schema.ordered or bool(scores.episodes["terminated"].all())
    if not is_whole or "reward" not in source.schema.specs:
        return result

    coder = _action_coder(scores, players, source)
    log = _log(scores, players, coder, options.gamma)
    mask = next((scores.steps[name] for name in _MASKS if name in scores.steps), None)
    decisions = [_decisions(scores.of_player(n), coder, mask) for n in range(len(players))]
    unused = _unused_columns(scores, players, source, options.ignore)
    if options.cross_fitted:
        decisions = _of_pairs(players, decisions, scores, log)
        seen = [np.zeros(log.episodes, bool) for _ in decisions]
    else:
        seen = [_trained_on(each, scores.episodes)[scores.is_sampled] for each in players]
    is_fresh, refusals = _fresh_episodes(names, seen, result.notes)
    for number, each in enumerate(decisions):
        refusals[number] = support.nothing_logged(each, coder.labels) or refusals[number]
    if scores.share < 1:
        result.warnings.append(
            f"To keep within the memory budget, the estimates use a random {log.episodes:,} of the "
            f"{len(scores.is_sampled):,} episodes. For more, raise --memory-budget "
            "(memory_budget=)."
        )

    def judged(is_in: Array) -> Judged:
        """Judges on the episodes that `is_in` marks, without those that a policy trained on."""
        whole = log.select(is_in)
        is_used = is_in & is_fresh if (is_in & is_fresh).any() else is_in
        used, steps = log.select(is_used), np.flatnonzero(is_used[log.episode])
        own = [each.at(steps) for each in decisions]
        estimates = estimate_all(
            used,
            own,
            cols.take_all(unused, steps),
            options.fqe_updates,
            options.fits_behaviour,
            options.progress,
        )
        logged = Estimate.mean_of(whole.returns)
        # A value is the gain over the log on the used episodes, plus the whole log's mean return.
        offset = logged - Estimate.mean_of(used.returns).among(is_used[is_in])
        for number, each in enumerate(estimates):
            for name, found in each.found.items():
                each.found[name] = found.among(is_used[is_in]) + offset
            if refusals[number] or not is_fresh[is_in].any():
                estimates[number] = Estimates.withheld(refusals[number] or _ALL_TRAINED_ON)
        distances = [departures.distance(used.actions, each) for each in own]
        described = [departures.describe(coder, used.actions, each) for each in own]
        longest = int(whole.lengths.max())
        return Judged(logged, whole.bounds, used.episodes, longest, estimates, distances, described)

    masks = {}
    if options.by is not None:
        column = segments.column_named(options.by, scores.steps, source.reading)
        masks = segments.of(cols.take(column, np.flatnonzero(log.t == 0)))
    result.overall = judged(np.ones(log.episodes, bool))
    result.segments = {label: judged(is_in) for label, is_in in masks.items()}
    return result


def misfits(names: Sequence[str], players: Sequence[Player], source: Source) -> list[float]:
    """For each player, the energy score of its sampled actions against the logged ones."""
    scores, _ = _scored(names, players, source, Options(greedy=False))
    coder = _action_coder(scores, players, source)
    drawn = [_decisions(scores.of_player(n), coder, None) for n in range(len(players))]
    return [departures.energy_score(coder.logged, each) for each in drawn]


def _scored(
    names: Sequence[str], players: Sequence[Player], source: Source, options: Options
) -> tuple[Scores, list[dict[str, float]]]:
    """One pass over the data, and one more for each policy that observes other columns of it."""
    passes: dict[Source, dict[int, Any]] = {}
    if not all(isinstance(each, Policy) for each in players):
        passes[source] = {}
    trained: dict[int, PolicyDecider] = {}
    for number, (name, player) in enumerate(zip(names, players, strict=True)):
        with _blamed(name if len(players) > 1 or options.may_lack_actions else None):
            if isinstance(player, Policy):
                own = sources.with_columns_of(player, source)
                decider = PolicyDecider(player, own, options.greedy, options.may_lack_actions)
                passes.setdefault(own, {})[number] = trained[number] = decider
            elif callable(player):
                passes[source][number] = _named(name, FunctionDecider(player, source))
    needs_pictures = not any(each.gives_features for each in trained.values())
    # `source` itself comes first, since `joined` takes the unused columns from the first pass.
    in_order = sorted(passes, key=lambda own: own is not source)
    scored = [scoring.score(own, passes[own], needs_pictures, options.progress) for own in in_order]
    fits = [trained[number].fit if number in trained else {} for number in range(len(players))]
    return scoring.joined(scored), fits


@contextlib.contextmanager
def _blamed(name: str | None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if name is None:
            raise
        raise type(error)(f"{name}: {error}") from error


def _named(name: str, decider: Decider) -> Decider:
    return _blamed(name)(decider)


def _action_coder(
    scores: Scores, players: Sequence[Player], source: Source
) -> encoding.ActionCoder:
    """An action column is discrete if its known spaces are, or else if it has few whole values."""
    logged = {name: scores.steps[name] for name in column_names.under("action", scores.steps)}
    spaces = [each._actor.env_spec.actions for each in players if isinstance(each, Policy)]
    discrete = []
    for name, column in logged.items():
        known = [each[name] for each in spaces or [source.spaces] if name in each]
        if not isinstance(column, np.ndarray):
            is_discrete = True
        elif known:
            is_discrete = all(space.discrete for space in known)
        else:
            drawn = [scores.of_player(number).get(name, column) for number in range(len(players))]
            numbers = [each for each in (column, *drawn) if each.dtype.kind == "f"]
            are_whole = not any((each % 1).any() for each in numbers)
            is_discrete = are_whole and len(np.unique(column)) <= _MOST_CHOICES
        if is_discrete:
            discrete.append(name)
    return encoding.ActionCoder(logged, discrete)


def _log(
    scores: Scores, players: Sequence[Player], coder: encoding.ActionCoder, gamma: float
) -> Log:
    steps = scores.steps
    observed = [*column_names.under("obs", steps), *sorted(_extra_inputs(players) & steps.keys())]
    learned = [scores.of_player(number).get("features") for number in range(len(players))]
    columns = [steps[name] for name in observed] + [each for each in learned if each is not None]
    return Log(
        lengths=scores.episodes["length"][scores.is_sampled],
        terminated=scores.episodes["terminated"][scores.is_sampled].astype(bool),
        states=encoding.states(columns or [np.zeros(len(steps["reward"]))]),
        actions=coder.logged,
        choices=len(coder.labels),
        rewards=steps["reward"].astype(np.float64),
        log_probs=steps.get(scoring.LOGGER),
        gamma=gamma,
    )


def _decisions(columns: Columns, coder: encoding.ActionCoder, mask: Array | None) -> Decisions:
    """Encodes one player's columns. Empty columns mean random play."""
    if not columns:
        return coder.random(mask)
    drawn = {name: columns[name] for name in column_names.under("action", columns)}
    return Decisions(coder(drawn), columns.get("log_prob"))


def _extra_inputs(players: Sequence[Player]) -> set[str]:
    """The columns that a policy reads besides observations, actions and rewards."""
    return {name for each in players if isinstance(each, Policy) for name in each._extra_names}


def _unused_columns(
    scores: Scores, players: Sequence[Player], source: Source, ignore: Sequence[str]
) -> Columns:
    """The columns with one value a step that have no role, and that no policy reads."""
    extras = {
        name: column
        for name, column in scores.steps.items()
        if name[0] != "@" and not roles.has_role(name) and np.ndim(column[:1]) < 2
    }
    known = set(map(roles.plain, [*extras, *source.reading.extras]))
    for name in ignore:
        if roles.plain(name) not in known:
            listed = roles.listing(list(extras))
            raise UserError(f"There is no unused column {name!r} to ignore. They are: {listed}.")
    policies = [each for each in players if isinstance(each, Policy)]
    observed = [each._features.reading.roles.values() for each in policies]
    used = {*ignore, *_extra_inputs(players)}
    used.update(name for by_role in observed for names in by_role for name in names)
    plain = set(map(roles.plain, used))
    return {name: column for name, column in extras.items() if roles.plain(name) not in plain}


_ALL_TRAINED_ON = "a policy trained on all of these episodes"


def _fresh_episodes(
    names: Sequence[str], seen: Sequence[Array], notes: list[str]
) -> tuple[Array, list[str | None]]:
    """Marks the sampled episodes that no policy trained on, and adds a note for each that did.

    A policy that would leave too few is not judged. The list has that reason for it, or else None.
    """
    is_fresh = np.ones(len(seen[0]), bool)
    refusals: list[str | None] = [None] * len(seen)
    for number in np.argsort([each.sum() for each in seen], kind="stable"):
        if not seen[number].any():
            continue
        share = f"trained on about {seen[number].mean():.0%} of these episodes"
        if (is_fresh & ~seen[number]).sum() < support.FEWEST_EPISODES:
            refusals[number] = f"it {share}, which leaves too few to judge it on. Give new ones"
        else:
            is_fresh &= ~seen[number]
            notes.append(f"{names[number]} {share}, so those are left out of the estimates.")
    return is_fresh, refusals


def _of_pairs(
    players: Sequence[Player], decisions: Sequence[Decisions], scores: Scores, log: Log
) -> list[Decisions]:
    merged = []
    for player, first, second in zip(players[::2], decisions[::2], decisions[1::2], strict=True):
        is_seen = _trained_on(player, scores.episodes)[scores.is_sampled][log.episode]
        choice = np.where(is_seen[:, None], second.drawn.choice, first.drawn.choice)
        amounts = np.where(is_seen[:, None, None], second.drawn.amounts, first.drawn.amounts)
        merged.append(Decisions(Actions(choice, amounts)))
    return merged


def _trained_on(player: Player, episodes: Columns) -> Array:
    if not isinstance(player, Policy):
        return np.zeros(len(episodes["length"]), bool)
    origin = player._provenance
    if origin.trained_on is not None:
        return origin.trained_on.may_hold(episodes)
    # With no record of the episodes, as for single transitions, compare step and reward totals.
    is_same = origin.data.get("steps") == episodes["length"].sum() and math.isclose(
        origin.data["reward_sum"], episodes["return"].sum(), rel_tol=1e-6
    )
    return np.full(len(episodes["length"]), is_same)
