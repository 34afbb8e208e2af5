import collections
import functools
import itertools

import numpy as np
import pytest
from helpers import assert_same_weights, dataset, joined, random_episodes, train

import offline_rl as orl
from offline_rl.connectors import DecodePNG, FrameStack, NormalizeObs
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.loader import Loader
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.stores.rank_reader import RankReader
from offline_rl.loader.stores.streaming import StreamingStore


def in_parts(episodes, parts):
    return functools.reduce(
        lambda a, b: a + b, (dataset(episodes[part::parts]) for part in range(parts))
    )


def streamed(data, rank=0, world=1, **options):
    """As `train` streams for one of its learners."""
    source = data._source
    plan = BatchPlan(fitting.fitted_chain([], source), ["obs", "action"], SampleSpec())
    memory = MemoryPlan.choose(plan, source, None, 60_000, 32)
    reader = RankReader(
        source.partitions, source.schema, source.engine, plan, memory, rank=rank, world_size=world
    )
    return Loader(StreamingStore(reader), plan, 32, 0, **options)


@pytest.mark.parametrize(("parts", "world"), [(1, 3), (2, 3), (12, 2), (40, 1)])
def test_a_pass_gives_each_episode_to_one_learner_and_the_next_pass_differs(parts, world):
    episodes = [
        *random_episodes(0, count=39),
        orl.Episode(
            obs=np.zeros((900, 3), np.float32),
            actions=np.arange(900) + 1000,
            rewards=np.zeros(900, np.float32),
            id=99,
        ),
    ]
    data = in_parts(episodes, parts)

    def actions(rank, passes):
        return joined(streamed(data, rank, world, passes=passes))["action"]

    taken = [actions(rank, 1) for rank in range(world)]
    assert sorted(np.concatenate(taken)) == sorted(np.concatenate([e.actions for e in episodes]))
    assert all(sum(set(e.actions) <= set(own) for own in taken) == 1 for e in episodes)
    twice = [actions(rank, 2) for rank in range(world)]
    assert set(collections.Counter(np.concatenate(twice)).values()) == {2}
    assert list(twice[0][len(taken[0]) :]) != list(taken[0])


def test_batches_mix_many_shards(tmp_path):
    for label in range(50):
        orl.from_arrays(
            np.zeros((2000, 8), np.float32),
            np.full(2000, label),
            terminated=np.arange(2000) % 500 == 499,
        ).write(tmp_path / str(label))
    batches = orl.batches(orl.read(tmp_path), batch_size=64, memory_budget="1MB", steps=3500)
    labels = [set(batch["action"].tolist()) for batch in batches]
    assert (
        min(len(set().union(*labels[start : start + 20])) for start in range(len(labels) - 19))
        >= 16
    )


@pytest.mark.parametrize("parts", [1, 40])
def test_a_cursor_goes_on_exactly_where_it_was(parts):
    data = in_parts(random_episodes(0, count=80), parts)
    loader = streamed(data)
    whole = [(batch, loader.cursor) for batch in itertools.islice(loader, 60)]
    for stop in range(0, 50, 3):
        rest = itertools.islice(streamed(data, cursor=whole[stop][1]), 9)
        assert [b["action"].tolist() for b in rest] == [
            b["action"].tolist() for b, _ in whole[stop + 1 :][:9]
        ]


def test_a_streamed_run_resumes_bit_for_bit(cartpole, tmp_path):
    settings = {"memory_budget": "60kB", "env": None}
    train(orl.MARWIL(), orl.read(cartpole), tmp_path / "whole", steps=20, **settings)
    train(orl.MARWIL(), orl.read(cartpole), tmp_path / "parts", steps=7, **settings)
    orl.train(out=tmp_path / "parts", resume=True, steps=20, progress=False)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_decoded_encoded_and_streamed_data_give_the_same_samples(pong, engine):
    def samples(**options):
        data = orl.read(pong / "episodes", engine=engine)
        batch = joined(
            orl.batches(data, connectors=[DecodePNG(), FrameStack(4), NormalizeObs()], **options)
        )
        return sorted(
            zip(np.abs(batch["obs"]).sum((1, 2, 3)).round(1), batch["action"], strict=True)
        )

    assert samples() == samples(memory_budget="1MB") == samples(memory_budget="4MB", stream=True)


def test_a_budget_that_is_too_small_says_what_would_do(pong):
    with pytest.raises(orl.UserError, match=r"Give at least [\d.]+ MB") as caught:
        orl.batches(orl.read(pong / "episodes"), memory_budget="10kB")
    enough = str(caught.value).partition("at least ")[2].rstrip(".")
    assert next(orl.batches(orl.read(pong / "episodes"), memory_budget=enough, stream=True))


def test_a_budget_that_the_batches_alone_overrun_is_warned_of(pong):
    with pytest.warns(orl.OfflineRLWarning, match="more than the budget"):
        orl.batches(orl.read(pong / "episodes"), memory_budget="4MB", batch_size=1024, stream=True)


@pytest.mark.ray
def test_frames_decoded_by_ray_s_tasks_equal_those_decoded_by_threads(pong):
    def first_batch(**options):
        data = orl.read(pong / "episodes", engine="ray", **options)
        assert data._source.engine.decodes_elsewhere == bool(options)
        return next(orl.batches(data, stream=True, memory_budget="50MB"))["obs"]

    by_tasks = first_batch(ray_options={"map_batches_kwargs": {"num_cpus": 1}})
    assert by_tasks.any() and by_tasks.equal(first_batch())
