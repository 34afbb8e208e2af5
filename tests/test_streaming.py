import collections
import functools
import itertools
import multiprocessing
import threading
import time

import numpy as np
import pyarrow as pa
import pytest
from helpers import assert_same_weights, dataset, joined, random_episodes, train

import offline_rl as orl
from offline_rl.connectors import DecodePNG, FrameStack, NormalizeObs
from offline_rl.execution import engines
from offline_rl.execution.ray_transport import boxed, unboxed
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import Recipe
from offline_rl.loader.memory_plan import Memory
from offline_rl.loader.samplers import Sampling
from offline_rl.loader.stores import resident, streaming
from offline_rl.loader.stores.rank_reader import Shards


def in_parts(episodes, parts):
    return functools.reduce(
        lambda a, b: a + b, (dataset(episodes[part::parts]) for part in range(parts))
    )


def shards_of(data, **others):
    source = data._source
    recipe = Recipe(fitting.fitted_chain([], source), ["obs", "action"], Sampling())
    return Shards(
        source.parts,
        source.form,
        source.engine,
        recipe,
        Memory.plan(recipe, source, None, 60_000, 32),
        0,
        **others,
    )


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
        return joined(
            b
            for b, _ in streaming.batches(
                shards_of(data, rank=rank, world=world), 32, passes=passes
            )
        )["action"]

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
    shards = shards_of(in_parts(random_episodes(0, count=80), parts))
    whole = list(itertools.islice(streaming.batches(shards, 32), 60))
    for stop in range(0, 50, 3):
        rest = itertools.islice(streaming.batches(shards, 32, cursor=whole[stop][1]), 9)
        assert [b["action"].tolist() for b, _ in rest] == [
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


@pytest.mark.parametrize(("before", "after"), [(5, 5), (5, 7), (16, 3)])
def test_resident_batches_go_on_from_any_cursor_with_any_batch_size(before, after):
    source = dataset(random_episodes(0, count=40))._source
    recipe = Recipe(fitting.fitted_chain([], source), ["obs", "action"], Sampling())
    store = resident.load(source, recipe, Memory("decoded", 10**6, 100, 10**6))
    whole = list(resident.batches(store, recipe, before, 0, passes=2))
    for stop in range(0, len(whole) - 1, 3):
        rest = list(resident.batches(store, recipe, after, 0, passes=2, cursor=whole[stop][1]))
        assert {len(batch["action"]) for batch, _ in rest[:-1]} <= {after}
        np.testing.assert_array_equal(
            joined(b for b, _ in rest)["action"], joined(b for b, _ in whole[stop + 1 :])["action"]
        )


def test_a_boxed_item_comes_back_whole_and_a_slice_leaves_its_array_behind():
    frames = np.random.default_rng(0).integers(256, size=(40, 84, 84), dtype=np.uint8)
    texts = pa.array([b"x" * 1000] * 1000, pa.large_binary())
    items = [{"texts": texts[3:5]}, {"frames": frames, "more": frames[::-1].copy()}]
    tables = [boxed(item) for item in items]
    assert tables[0].nbytes < 5000
    first, second = unboxed(pa.concat_tables(tables).combine_chunks())
    assert first["texts"].equals(texts[3:5])
    np.testing.assert_array_equal([second["frames"], second["more"][::-1]], [frames, frames])


@pytest.mark.ray
def test_ray_decodes_only_a_few_items_ahead_of_the_consumer(tmp_path):
    def mark(item):
        (tmp_path / str(item[0])).touch()
        return item

    def items(start):
        return (np.full(20_000, number) for number in range(start, start + 20))

    engine = engines.choose("ray", 0, {})
    tasks = [functools.partial(items, start) for start in (0, 20)]
    ahead = []
    for number, item in enumerate(engine.run(tasks, mark, readers=1)):
        assert item[0] == number
        time.sleep(1.5 if number == 8 else 0)
        ahead.append(len(list(tmp_path.iterdir())) - number - 1)
    assert len(ahead) == 40 and max(ahead) <= 2 * engine.workers + 4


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


def test_decoding_threads_last_from_pass_to_pass_and_a_fork_gets_its_own():
    def threads_of_a_pass():
        engine = engines.Engine(cpus=1)
        return set(engine.run([lambda: iter(range(9))], lambda _: threading.current_thread()))

    assert threads_of_a_pass() == threads_of_a_pass()
    child = multiprocessing.get_context("fork").Process(target=threads_of_a_pass, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
