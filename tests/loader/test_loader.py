"""The Loader's contract, over every store. Each step's action is unique."""

import collections
import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
from helpers import dataset, held_as, joined, random_episodes
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import offline_rl as orl
from offline_rl.connectors import Augmentation, FrameStack

pytestmark = pytest.mark.filterwarnings("ignore:(The data takes|This DataLoader will create)")
EPISODES = random_episodes(0, count=30, longest=40, final=True)
STEPS = sum(map(len, EPISODES))
STORES = ["resident", "mapped", "streamed", "buffer"]
SAMPLES = [{}, {"n_step": (1, 3)}, {"seq_len": 6, "burn_in": 2}]


@dataclasses.dataclass(frozen=True)
class Jitter(Augmentation):
    def __call__(self, obs, draws):
        return obs + draws


def make(store, **options):
    # So small that a stream makes several pools.
    data, budget = held_as(store, EPISODES, "40kB")
    defaults = {"batch_size": 50, "connectors": [FrameStack(2), Jitter()]}
    return orl.batches(data, **budget, **defaults | options)


def actions(batches):
    return [batch["action"].tolist() for batch in batches]


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("store", ["resident", "mapped", "streamed"])
def test_these_tests_use_the_store_that_they_name(store):
    assert make(store)._memory.mode == store


@pytest.mark.parametrize("sample", SAMPLES)
def test_mapped_data_gives_the_batches_that_it_would_in_memory(sample):
    assert_same(make("mapped", **sample), make("resident", **sample))


@pytest.mark.parametrize("length", [{}, {"epochs": 3}, {"steps": 7}])
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("store", STORES)
def test_len_is_the_batches_of_every_epoch(store, sample, length):
    loader = make(store, **sample, **length)
    counts = [len(loader), *(sum(1 for _ in loader) for _ in range(3)), len(loader)]
    assert len(set(counts)) == 1 and counts[0] > 1


@pytest.mark.parametrize("store", STORES)
def test_each_loop_is_a_new_order_of_all_the_steps_and_follows_the_seed(store):
    loader = make(store)
    orders = [joined(loader)["action"].tolist() for _ in range(3)]
    assert all(sorted(order) == list(range(STEPS)) for order in orders)
    assert len({tuple(order) for order in orders}) == 3
    again = make(store)
    assert [joined(again)["action"].tolist() for _ in range(3)] == orders


@pytest.mark.parametrize("length", [{}, {"steps": 9}])
@pytest.mark.parametrize("store", STORES)
def test_a_half_used_loader_goes_on_and_one_used_by_count_starts_again(store, length):
    whole = make(store, **length)
    first, second = actions(whole), actions(whole)
    loader = make(store, **length)
    begun = [next(loader), next(iter(loader))]
    assert actions([*begun, *loader]) == first

    loader = make(store, **length)
    assert actions(next(loader) for _ in first) == first
    assert actions(loader) == second


def test_next_and_an_iterator_stay_finished():
    loader = make("resident")
    iterator = iter(loader)
    assert len(list(iterator)) == len(loader)
    assert list(iterator) == [] and next(loader, None) is None


@pytest.mark.parametrize("world_size", [2, 3, 7])
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("store", STORES)
def test_ranks_split_the_same_global_batches(store, sample, world_size):
    whole = make(store, **sample)
    ranks = [make(store, rank=n, world_size=world_size, **sample) for n in range(world_size)]
    assert {len(rank) for rank in ranks} == {len(whole)}
    for _ in range(2):
        for batch, *parts in zip(whole, *ranks, strict=True):
            assert_same([{n: torch.cat([part[n] for part in parts]) for n in batch}], [batch])
            assert np.ptp([len(part["action"]) for part in parts]) <= 1


def test_a_last_batch_with_fewer_rows_than_ranks_reaches_every_rank():
    ranks = [make("resident", batch_size=STEPS - 1, rank=n, world_size=2) for n in range(2)]
    assert [len(actions(rank)[1]) for rank in ranks] == [0, 1]


@pytest.mark.parametrize("length", [{}, {"epochs": 2}, {"steps": 5}])
@pytest.mark.parametrize("sample", [{"n_step": (1, 3)}, {"seq_len": 4}])
@pytest.mark.parametrize("store", STORES)
def test_a_state_resumes_at_the_exact_batch_from_anywhere(store, sample, length):
    loader = make(store, batch_size=130, **sample, **length)
    states, batches = [loader.state_dict()], []
    for _ in range(3):
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
    resumed = make(store, batch_size=130, **sample, **length)
    for given, state in enumerate(states[: 2 * len(loader) + 1]):
        resumed.load_state_dict(state)
        rest = [*resumed, *resumed][: len(loader)]
        assert_same(rest, batches[given:][: len(loader)])


@pytest.mark.parametrize(("before", "after"), [(5, 5), (5, 7), (16, 3)])
def test_resident_batches_go_on_from_any_state_with_any_batch_size(before, after):
    data = dataset(random_episodes(0, count=40))
    loader = orl.batches(data, batch_size=before, epochs=2)
    whole = [(batch, loader.state_dict()) for batch in loader]
    for stop in range(0, len(whole) - 1, 3):
        resumed = orl.batches(data, batch_size=after, epochs=2)
        resumed.load_state_dict(whole[stop][1])
        rest = list(resumed)
        assert {len(batch["action"]) for batch in rest[:-1]} <= {after}
        np.testing.assert_array_equal(
            joined(rest)["action"], joined(b for b, _ in whole[stop + 1 :])["action"]
        )


@pytest.mark.parametrize("store", STORES)
def test_a_state_serves_another_number_of_ranks(store):
    loader = make(store, rank=1, world_size=3)
    next(loader)
    alone = make(store)
    alone.load_state_dict(loader.state_dict())
    assert actions(alone) == actions(make(store))[1:]


@pytest.mark.parametrize(
    ("other", "name"),
    [
        (lambda: make("resident", seed=1), r"seed\n +saved: 0\n +new: +1"),
        (lambda: make("resident", seq_len=3), "seq_len"),
        (lambda: make("streamed"), "store"),
        (lambda: orl.batches(dataset(EPISODES[1:])), "steps"),
    ],
)
def test_a_state_from_another_order_is_refused(other, name):
    with pytest.raises(orl.UserError, match=name):
        other().load_state_dict(make("resident").state_dict())


def test_an_interrupted_batch_is_not_the_end_of_the_epoch():
    interruptions = []

    def grow(obs):
        if interruptions:
            raise interruptions.pop()
        return torch.cat([obs, obs], 1)

    loader = make("resident", connectors=[grow])
    interruptions.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        next(loader)
    assert actions(loader) == actions(make("resident"))


def test_each_epoch_over_a_buffer_has_what_it_holds_then():
    buffer = orl.EpisodeBuffer(steps=100)
    buffer.add(EPISODES[0])
    loader = orl.batches(buffer)
    for episode in EPISODES[1:3]:
        buffer.add(episode)
        assert len(joined(loader)["action"]) == len(buffer) > len(EPISODES[0])


@pytest.mark.parametrize("store", STORES)
def test_one_dataloader_worker_gives_the_epochs_that_a_plain_loop_does(store):
    plain = make(store)
    in_worker = DataLoader(make(store), batch_size=None, num_workers=1, timeout=60)
    for _ in range(3):
        assert actions(in_worker) == actions(plain)


def test_dataloader_workers_refuse_what_would_repeat_or_hang():
    begun = make("streamed")
    next(begun)
    for loader, workers, cause in ((make("resident"), 2, "same batches"), (begun, 1, "threads")):
        with pytest.raises(orl.UserError, match=cause):
            next(iter(DataLoader(loader, batch_size=None, num_workers=workers, timeout=60)))
    with pytest.raises(orl.UserError, match="state_dict"):
        pickle.dumps(begun)


@pytest.mark.parametrize("store", ["resident", "streamed"])
def test_following_that_advice_gives_every_step_once(store):
    class Steps(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return iter(make(store, rank=worker.id, world_size=worker.num_workers))

    found = joined(DataLoader(Steps(), batch_size=None, num_workers=2, timeout=60))
    assert sorted(found["action"]) == list(range(STEPS))


@pytest.mark.parametrize("options", [{"rank": 2, "world_size": 2}, {"world_size": 51}])
def test_impossible_ranks_are_refused(options):
    with pytest.raises(orl.UserError, match="rank"):
        make("resident", **options)


@pytest.mark.parametrize("steps", range(1, 18))
def test_windows_start_at_every_step_and_each_pass_has_every_step_once(steps):
    data = orl.from_arrays(np.zeros((steps, 1)), np.arange(steps))
    loader = orl.batches(data, seq_len=5)
    starts = set()
    for _ in range(60):
        batch = joined(loader)
        assert collections.Counter(batch["action"][batch["mask"]]) == dict.fromkeys(range(steps), 1)
        assert batch["mask"][:, 0].all()
        starts |= set(batch["action"][:, 0])
    assert starts == (set(range(steps)) if steps > 5 else {0})


def test_the_parts_of_a_dict_get_their_own_draws():
    data = orl.from_arrays({"left": np.zeros((50, 1)), "right": np.zeros((50, 1))}, np.arange(50))
    obs = next(orl.batches(data, connectors=[Jitter()]))["obs"]
    assert len(set(torch.cat([obs["left"], obs["right"]]).ravel().tolist())) == 100


@pytest.mark.parametrize("options", [{}, {"stream": True}])
def test_a_stage_that_gives_an_unsigned_type_loses_no_step(options):
    def narrow(obs):
        return obs.to(torch.uint16)

    parts = [orl.from_arrays(np.full((50, 16), n), np.arange(50) + 50 * n) for n in range(6)]
    batch = joined(orl.batches(sum(parts[1:], parts[0]), connectors=[narrow], **options))
    assert sorted(batch["action"]) == list(range(300)) and batch["obs"].dtype == np.int64
    np.testing.assert_array_equal(batch["obs"][:, 0], batch["action"] // 50)


@pytest.fixture
def threaded(monkeypatch):
    uses_threads = "offline_rl.loader.batch_builder.BatchBuilder._uses_threads"
    monkeypatch.setattr(uses_threads, lambda builder, pool: pool.builds_ahead)


@pytest.mark.parametrize("store", STORES)
def test_batches_that_are_built_on_threads_are_the_same(store, request):
    options = {"connectors": [FrameStack(2)], "n_step": (1, 3), "batch_size": 20, "epochs": 2}
    expected = list(make(store, **options))
    request.getfixturevalue("threaded")
    loader = make(store, **options)
    begun = [next(loader) for _ in range(5)]
    resumed = make(store, **options)
    resumed.load_state_dict(loader.state_dict())
    assert_same([*begun, *resumed], expected)


def test_a_fork_goes_on_without_the_threads_of_its_parent(threaded):
    loader = make("resident", connectors=[])
    next(loader)
    in_worker = DataLoader(loader, batch_size=None, num_workers=1, timeout=60)
    assert actions(in_worker) == actions(make("resident", connectors=[]))[1:]
