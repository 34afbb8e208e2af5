import dataclasses

import numpy as np
import pytest
from helpers import assert_same_weights, dataset, joined, random_episodes, train

import offline_rl as orl

# An action's thousands tell its dataset.
PARTS = [
    [dataclasses.replace(e, actions=e.actions + 1000 * n) for e in random_episodes(n, count)]
    for n, count in enumerate((30, 3, 10))
]


def parts():
    return [dataset(episodes) for episodes in PARTS]


def actions(data, **options):
    return joined(orl.batches(data, **{"batch_size": 40, "steps": 50} | options))["action"]


def shares(drawn):
    return (np.bincount(drawn // 1000, minlength=3) / len(drawn)).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_every_batch_has_the_shares_and_each_part_its_own_passes(seed):
    weights = np.random.default_rng(seed).uniform(0.2, 1, 3)
    drawn = actions(orl.mix(parts(), weights), seed=seed)
    for batch in drawn.reshape(-1, 40):
        assert shares(batch) == pytest.approx(weights / weights.sum(), abs=2 / 40)
    for number, episodes in enumerate(PARTS):
        own, every = drawn[drawn // 1000 == number], np.concatenate([e.actions for e in episodes])
        passes = own[: len(own) // len(every) * len(every)].reshape(-1, len(every))
        assert len(passes) and (np.sort(passes) == every).all()


def test_default_zero_and_nested_weights():
    a, b, c = parts()
    assert shares(actions(orl.mix([a, b]))) == [0.5, 0.5, 0]
    assert shares(actions(orl.mix([a, b, c], [3, 0, 1]))) == [0.75, 0, 0.25]
    assert shares(actions(orl.mix([a, orl.mix([b, c], [3, 1])]))) == [0.5, 0.375, 0.125]
    assert len(list(orl.mix([a, b]).episodes())) == 33


@pytest.mark.parametrize("how", [{"memory_budget": "2kB"}, {"stream": True}], ids=str)
def test_the_batches_do_not_depend_on_memory_ranks_or_a_restart(how):
    def mixed():
        return orl.mix(parts(), [1, 2, 1])

    expected = actions(mixed())
    np.testing.assert_array_equal(actions(mixed(), **how), expected)
    halves = [actions(mixed(), rank=rank, world_size=2, **how).reshape(50, 20) for rank in (0, 1)]
    np.testing.assert_array_equal(np.hstack(halves).ravel(), expected)
    first, second = (orl.batches(mixed(), batch_size=40, steps=50, **how) for _ in range(2))
    for _ in range(7):
        next(first)
    second.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(joined(second)["action"], expected[7 * 40 :])
    with pytest.raises(orl.UserError, match="shares of the mix"):
        orl.batches(orl.mix(parts()), batch_size=40).load_state_dict(first.state_dict())


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_files_and_prepared_data_mix_and_the_cache_keeps_the_parts_apart(tmp_path, engine, cache):
    for number, data in enumerate(parts()):
        data.write(tmp_path / str(number))
    a, b, c = (orl.read(tmp_path / name, engine=engine) for name in "012")
    small = {"memory_budget": "2kB"}
    assert shares(actions(orl.mix([a, b], [1, 3]), **small)) == [0.25, 0.75, 0]
    assert shares(actions(orl.mix([b, a], [1, 3]), **small)) == [0.75, 0.25, 0]
    prepared = [orl.prepare(each, tmp_path / f"p{n}") for n, each in enumerate([b, c])]
    assert shares(actions(orl.mix(prepared, [1, 3]), **small)) == [0, 0.25, 0.75]
    assert shares(actions(orl.mix([a, prepared[0]], [1, 3]), **small)) == [0.25, 0.75, 0]


def test_a_run_resumes_exactly_without_being_given_its_data_again(tmp_path):
    for number, data in enumerate(parts()):
        data.write(tmp_path / str(number))
    mixed = orl.mix([orl.read(tmp_path / name) for name in "02"], [1, 3])
    train(orl.BC(batch_size=8), mixed, tmp_path / "whole", steps=9)
    train(orl.BC(batch_size=8), mixed, tmp_path / "halves", steps=4)
    orl.train(out=tmp_path / "halves", resume=True, steps=9)
    assert_same_weights(tmp_path / "whole", tmp_path / "halves")


def test_what_would_lose_the_weights_says_so(tmp_path):
    a, b, c = parts()
    for weights in ([1], [1, -1], [0, 0], [1, float("nan")]):
        with pytest.raises(orl.UserError, match="mix needs 2 weights"):
            orl.mix([a, b], weights)
    with pytest.raises(orl.UserError, match="lose its weights"):
        orl.mix([a, b]) + c
    with pytest.raises(orl.UserError, match="Prepare each dataset"):
        orl.prepare(orl.mix([a, b]), tmp_path / "prepared")
    with pytest.warns(orl.OfflineRLWarning, match="no weights"):
        orl.mix([a, b]).write(tmp_path / "copy")
    assert len(list(orl.read(tmp_path / "copy").episodes())) == 33


@pytest.mark.parametrize("order", [1, -1])
def test_parts_may_differ_in_rewards_and_in_how_pictures_are_stored(tmp_path, order):
    frames = np.arange(6, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
    orl.from_arrays(frames, np.arange(6), np.ones(6)).write(tmp_path / "png", "lerobot")
    both = [orl.read(tmp_path / "png"), orl.from_arrays(frames, 1000 + np.arange(6))][::order]
    with pytest.warns(orl.OfflineRLWarning, match="the mix has none"):
        batch = next(orl.batches(orl.mix(both), batch_size=12))
    assert shares(batch["action"].numpy()) == [0.5, 0.5, 0]
    assert batch["obs"][:, 0, 0, 0].tolist() == (batch["action"] % 1000).tolist()
