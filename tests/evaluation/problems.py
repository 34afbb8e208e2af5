"""A logged problem whose true values are known, and rules that play it."""

import numpy as np

import offline_rl as orl

# What each rule does where the observation is -1, and where it is 1.
CHOICES = {"match": (0, 1), "zero": (0, 0), "one": (1, 1), "oppose": (1, 0)}
RULES = {name: lambda obs, own=own: own[int(obs[0] > 0)] for name, own in CHOICES.items()}
# The share of steps in which its action matches the observation, which earns 1.
SKILL = {"match": 1, "zero": 0.5, "one": 0.5, "oppose": 0}


def logs(seed, episodes, length, probabilities=True, lean=0.65):
    """The logger matches with the chance `lean`. Rewards are noisy, and episodes are cut."""
    rng, steps = np.random.default_rng(seed), episodes * length
    sign = rng.choice([-1.0, 1.0], steps)
    matches = rng.random(steps) < lean
    return orl.from_arrays(
        np.column_stack([sign, rng.normal(size=steps)]),
        ((sign > 0) == matches).astype(int),
        matches + rng.normal(size=steps),
        episode_id=np.arange(steps) // length,
        extras={"action_prob": np.where(matches, lean, 1 - lean)} if probabilities else {},
    )


def decisions(*arrays, **more):
    return orl.from_arrays(*arrays, terminated=np.ones(len(arrays[0]), bool), **more)


def by_name(ranking):
    return {each["name"]: each for each in ranking["policies"]}
