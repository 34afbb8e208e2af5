"""Over many logs, `compare`'s intervals cover the truth about as often as they claim."""

import numpy as np
import pytest
from problems import RULES, SKILL, logs

import offline_rl as orl

TRIALS = 200
# For each kind of episode: its share, and the chance that a step ends it.
KINDS = np.array([[0.9, 0.6], [0.1, 0.04]])


def unequal(seed):
    """Most episodes last a step or two. A tenth last 25 on average, and have most of the steps."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(2, 400, p=KINDS[:, 0])
    ids = np.repeat(np.arange(400), rng.geometric(KINDS[kinds, 1]))
    sign, matches = rng.choice([-1.0, 1.0], len(ids)), rng.random(len(ids)) < 0.65
    return orl.from_arrays(
        np.column_stack([sign, kinds[ids]]),
        ((sign > 0) == matches).astype(int),
        matches + rng.normal(size=len(ids)),
        terminated=np.diff(ids, append=-1) != 0,
        extras={"action_prob": np.where(matches, 0.65, 0.35)},
    )


def uneven_logger(seed):
    """Its chances are not recorded, and follow a number that the rewards follow too."""
    rng = np.random.default_rng(seed)
    sign, other = rng.choice([-1.0, 1.0], 1500), rng.normal(size=1500)
    matches = rng.random(1500) < 1 / (1 + np.exp(-other))
    return orl.from_arrays(
        np.column_stack([sign, other]),
        ((sign > 0) == matches).astype(int),
        matches + other + rng.normal(size=1500),
        episode_id=np.arange(1500) // 3,
    )


# A log, the mean length of its episodes, and its logger's skill.
PROBLEMS = {
    "very unequal lengths": (unequal, (KINDS[:, 0] / KINDS[:, 1]).sum(), 0.65),
    "a nearly deterministic logger": (lambda seed: logs(seed, 500, 3, lean=0.97), 3, 0.97),
    "fitted probabilities": (uneven_logger, 3, 0.5),
}


def covers(estimate, truth):
    return estimate["low"] <= truth <= estimate["high"]


@pytest.mark.slow
@pytest.mark.parametrize("problem", PROBLEMS)
def test_intervals_cover_the_truth_and_equals_are_not_told_apart(problem):
    make_log, length, logger_skill = PROBLEMS[problem]
    rules = {name: RULES[name] for name in ("match", "zero", "one")}
    values, gains, told_apart = [], [], []
    for seed in range(TRIALS):
        result = orl.compare(rules, make_log(seed), progress=False)
        for each in result["policies"]:
            if each["value"] is not None:
                skill = SKILL[each["name"]]
                values.append(covers(each, length * skill))
                gains.append(covers(each["over_logged"], length * (skill - logger_skill)))
        (equals,) = (e for e in result["differences"] if "match" not in (e["first"], e["second"]))
        told_apart.append(equals["verdict"] != "cannot tell")
    given = len(values) / (TRIALS * len(rules))
    print(
        f"{problem}: given {given:.1%}, values covered {np.mean(values):.1%}, gains covered "
        f"{np.mean(gains):.1%}, equals told apart {np.mean(told_apart):.1%}"
    )
    assert given > 0.5 and min(np.mean(values), np.mean(gains)) >= 0.88
    assert np.mean(told_apart) <= 0.1
