"""What a run logs, and which checkpoint it calls the best."""

import itertools
import json
import math
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import steps_saved, train

import offline_rl as orl
from offline_rl.training import monitor

DATA = orl.from_arrays(np.zeros((100, 4)), np.arange(100) % 2)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_return_that_is_not_finite_is_not_the_best_and_stops_nothing(tmp_path, broken):
    rewards = iter([broken, 3, 5, 4, 1])

    class Env(gym.Env):
        observation_space, action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(4, "f4"), {}

        def step(self, action):
            return np.zeros(4, "f4"), next(rewards), True, False, {}

    settings = {"env": Env, "eval_every": 2, "eval_episodes": 1, "stop_return": 100}
    with pytest.warns(orl.OfflineRLWarning, match="step 2 .* does not count"):
        train(orl.BC(), DATA, tmp_path, steps=8, **settings)
    train(orl.BC(), DATA, tmp_path, steps=10, resume=True, **settings)
    assert strict_json((tmp_path / "best.json").read_text()) == {"step": 6, "return_mean": 5}
    records = map(strict_json, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [r["return_mean"] for r in records if "return_mean" in r] == [None, 3, 5, 4, 1]


@pytest.mark.parametrize("first", [0, 1])
def test_a_term_that_only_some_updates_give_is_their_mean(tmp_path, first):
    updates = itertools.count()

    class Alternating(orl.BC):
        def loss(self, nets, batch, step):
            terms = super().loss(nets, batch, step)
            update = next(updates)
            if update % 2 == first:
                terms["update"] = torch.full_like(terms["loss"], update)
            return terms

    assert train(Alternating(), DATA, tmp_path, steps=6).metrics["update"] == 2 + first


def test_a_callback_that_fails_does_not_cost_the_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(orl.BC(), DATA, tmp_path, callback=lambda record: 1 / 0)
    assert steps_saved(tmp_path) == [5]


def test_a_misspelt_need_is_warned_of(tmp_path):
    class Misspelt(orl.BC):
        def needs(self):
            return {"nstep": 3}

    with pytest.warns(orl.OfflineRLWarning, match="needs gives 'nstep'"):
        train(Misspelt(), DATA, tmp_path)


def test_max_seconds_goes_on_counting_after_the_learners_restart(tmp_path, monkeypatch):
    """Each update takes a second, and the learners start again after the third."""
    now, report = itertools.count(), monitor.RunMonitor.__call__
    clock = types.SimpleNamespace(monotonic=lambda: clock.seconds, seconds=0)

    def restarting(self, news):
        clock.seconds = next(now)
        stops = report(self, news)
        if news.step == 3:
            self.rewind()
        return stops

    monkeypatch.setattr(monitor, "time", clock)
    monkeypatch.setattr(monitor.RunMonitor, "__call__", restarting)
    settings = {"steps": 20, "checkpoint_every": 1, "max_seconds": 4.5}
    assert train(orl.BC(), DATA, tmp_path, **settings).steps == 7
