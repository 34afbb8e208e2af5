import collections
import json
import shutil

import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_same_weights,
    dataset,
    in_parts,
    joined,
    random_episodes,
    resume,
    train,
)

import offline_rl as orl
from offline_rl.connectors import DecodePNG, FrameStack, NormalizeObs

pytestmark = pytest.mark.filterwarnings("ignore:The data takes")


def streamed(data, **options):
    loader = orl.batches(data, **{"batch_size": 32, "memory_budget": "60kB"} | options, stream=True)
    assert loader._memory.mode == "streamed"
    return loader


@pytest.mark.parametrize("parts", [8, 40])
def test_a_pass_gives_each_step_once_and_the_next_pass_differs(parts):
    long_episode = orl.Episode(
        obs=np.zeros((900, 3), np.float32),
        actions=np.arange(900) + 1000,
        rewards=np.zeros(900, np.float32),
        id=99,
    )
    episodes = [*random_episodes(0, count=39), long_episode]
    expected = np.concatenate([e.actions for e in episodes])
    once, twice = (joined(streamed(in_parts(episodes, parts), epochs=n))["action"] for n in (1, 2))
    assert sorted(once) == sorted(expected)
    assert collections.Counter(twice) == dict.fromkeys(expected, 2)
    assert list(twice[len(once) :]) != list(once)


def test_batches_mix_many_shards(tmp_path):
    for label in range(50):
        orl.from_arrays(
            np.zeros((2000, 8), np.float32),
            np.full(2000, label),
            terminated=np.arange(2000) % 500 == 499,
        ).write(tmp_path / str(label))
    batches = streamed(orl.read(tmp_path), batch_size=64, memory_budget="1MB", steps=3500)
    labels = [set(batch["action"].tolist()) for batch in batches]
    assert (
        min(len(set().union(*labels[start : start + 20])) for start in range(len(labels) - 19))
        >= 16
    )


def test_one_large_file_is_not_walked_from_front_to_back(tmp_path):
    steps = np.arange(50_000)
    data = orl.from_arrays(
        np.zeros((len(steps), 8), np.float32), steps, terminated=steps % 50 == 49
    )
    data.write(tmp_path / "one")
    first = next(orl.batches(orl.read(tmp_path / "one"), memory_budget="200kB", stream=True))
    assert set((first["action"] // 5000).tolist()) == set(range(10))


def test_a_streamed_run_resumes_bit_for_bit(tmp_path):
    for part in range(8):
        dataset(random_episodes(part, count=20, longest=40)).write(tmp_path / "data" / str(part))
    settings = {"memory_budget": "60kB", "stream": True}
    train(orl.MARWIL(), orl.read(tmp_path / "data"), tmp_path / "whole", steps=20, **settings)
    train(orl.MARWIL(), orl.read(tmp_path / "data"), tmp_path / "parts", steps=7, **settings)
    resume(tmp_path / "parts", steps=20, progress=False)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("stream", [False, True])
def test_a_streamed_run_of_the_first_release_resumes(tmp_path, stream):
    """It was made with two learners, each with a cursor of its own."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "streamed-run-v1", tmp_path / "run")
    data = orl.read(ROOT / "tests" / "fixtures" / "dataset-v1")
    budget = {"stream": True, "memory_budget": "1MB"} if stream else {"stream": False}
    result = resume(tmp_path / "run", data=data, steps=12, num_learners=1, progress=False, **budget)
    manifest = json.loads(max(tmp_path.glob("run/checkpoints/*/checkpoint.json")).read_text())
    cursor = manifest["cursor"]
    assert result.steps == 12 and ("pass" in cursor) == stream


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_resident_mapped_and_streamed_data_give_the_same_samples(pong, engine):
    def samples(**options):
        data = orl.read(pong / "episodes", engine=engine)
        batch = joined(
            orl.batches(data, connectors=[DecodePNG(), FrameStack(4), NormalizeObs()], **options)
        )
        return sorted(
            zip(np.abs(batch["obs"]).sum((1, 2, 3)).round(1), batch["action"], strict=True)
        )

    assert samples() == samples(memory_budget="1MB") == samples(memory_budget="4MB", stream=True)


def test_a_budget_that_is_too_small_says_what_would_do(pong, tmp_path):
    for number in range(8):
        shutil.copytree(pong / "episodes", tmp_path / str(number))
    with pytest.raises(orl.UserError, match=r"Give at least [\d.]+ MB") as caught:
        orl.batches(orl.read(tmp_path), memory_budget="10kB", stream=True)
    enough = str(caught.value).partition("at least ")[2].rstrip(".")
    assert next(orl.batches(orl.read(tmp_path), memory_budget=enough, stream=True))


def test_a_budget_that_the_batches_alone_overrun_is_warned_of(pong):
    with pytest.warns(orl.OfflineRLWarning, match="more than the budget"):
        orl.batches(orl.read(pong / "episodes"), memory_budget="4MB", batch_size=1024, stream=True)


@pytest.mark.ray
def test_frames_decoded_by_ray_s_tasks_equal_those_decoded_by_threads(pong):
    def first_batch(**options):
        data = orl.read(pong / "episodes", **options)
        return next(orl.batches(data, stream=True, memory_budget="50MB"))["obs"]

    by_tasks = first_batch(engine="ray", ray_options={"map_batches_kwargs": {"num_cpus": 1}})
    assert by_tasks.any() and by_tasks.equal(first_batch())
