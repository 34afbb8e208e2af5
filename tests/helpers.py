import functools
import io
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import imagecodecs
import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from fsspec.implementations.local import LocalFileSystem

import offline_rl as orl
from offline_rl.core import column_names
from offline_rl.data.formats.tfrecord import framing, tf_example

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
# The narrowest model that takes the same fast paths as the default one.
TINY = orl.Model(hidden=(128,))


def cartpole_expert(obs):
    return int(obs @ [0.1, 0.4, 3.0, 1.0] > 0)


def random_episodes(seed, count=8, longest=12, shape=(3,), final=None):
    """One-step and longer episodes with every kind of ending. Each action is unique."""
    rng, episodes, number = np.random.default_rng(seed), [], 0
    for index in range(count):
        steps, ending = (1 if index == 1 else int(rng.integers(1, longest + 1))), rng.integers(3)
        rows = steps + (bool(rng.integers(2)) if final is None else final)
        obs = rng.normal(size=(rows, *shape)).astype(np.float32)
        episodes.append(
            orl.Episode(
                obs=(obs * 50).astype(np.int64).astype(np.uint8) if len(shape) > 1 else obs,
                actions=np.arange(number, number := number + steps),
                rewards=rng.normal(size=steps).astype(np.float32),
                terminated=bool(ending == 0),
                truncated=bool(ending == 1),
                id=index,
            )
        )
    return episodes


def step_rows(episodes):
    return [
        {
            "episode_id": episode.id,
            "t": t,
            "obs": episode.obs[t].tolist(),
            "next_obs": episode.obs[t + 1].tolist() if t + 1 < len(episode.obs) else None,
            "action": episode.actions[t].tolist(),
            "reward": float(episode.rewards[t]),
            "terminated": episode.terminated and t == len(episode) - 1,
            "truncated": episode.truncated and t == len(episode) - 1,
        }
        for episode in episodes
        for t in range(len(episode))
    ]


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def write_parquet(path, rows, schema=None):
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows, schema), path)
    return path


def dataset(episodes):
    def joined(values):
        return np.concatenate(list(values))

    ends = joined(np.arange(len(e)) == len(e) - 1 for e in episodes)
    following = [
        e.obs[t + 1] if t + 1 < len(e.obs) else None for e in episodes for t in range(len(e))
    ]
    return orl.from_arrays(
        joined(e.obs[: len(e)] for e in episodes),
        joined(e.actions for e in episodes),
        joined(e.rewards for e in episodes),
        next_obs=following,
        terminated=ends & joined([e.terminated] * len(e) for e in episodes),
        truncated=ends & joined([e.truncated] * len(e) for e in episodes),
        episode_id=joined([e.id] * len(e) for e in episodes),
        extras={name: joined(e.extras[name] for e in episodes) for name in episodes[0].extras},
    )


def in_parts(episodes, parts):
    """A dataset of this many partitions. With too few, `stream=True` prepares it instead."""
    datasets = (dataset(episodes[part::parts]) for part in range(parts))
    return functools.reduce(lambda a, b: a + b, datasets)


def held_as(store, episodes, stream_budget):
    """Data and arguments that make `batches` use this store."""
    if store == "buffer":
        buffer = orl.EpisodeBuffer(steps=10_000)
        for episode in episodes:
            buffer.add(episode)
        return buffer, {}
    if store == "streamed":
        return in_parts(episodes, 8), {"stream": True, "memory_budget": stream_budget}
    return dataset(episodes), {"memory_budget": "2kB"} if store == "mapped" else {}


def assert_same_episodes(found, expected, ids=True):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.terminated, ours.truncated) == (theirs.terminated, theirs.truncated)
        assert not ids or ours.id == theirs.id
        for name in ("obs", "actions", "rewards"):
            left, right = (
                column_names.flatten(name, getattr(each, name)) for each in (ours, theirs)
            )
            assert left.keys() == right.keys()
            for path in left:
                np.testing.assert_array_equal(left[path], right[path], err_msg=path)


def joined(batches):
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]).numpy() for name in batches[0]}


def train(algorithm, data, out, **settings):
    return orl.train(
        algorithm, data, out=out, **{"progress": False, "model": TINY, "steps": 5} | settings
    )


def saved_tensors(run):
    latest = max((Path(run) / "checkpoints").glob("step-*"))
    files = sorted(latest.glob("*.safetensors"))
    return {n: t for file in files for n, t in safetensors.torch.load_file(file).items()}


def assert_same_weights(left, right):
    left, right = saved_tensors(left), saved_tensors(right)
    assert left.keys() == right.keys()
    assert [name for name in left if not torch.equal(left[name], right[name])] == []


def python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, **options):
    return list(orl.read(path, **options).episodes())


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_records(path, examples):
    with path.open("wb") as stream:
        for example in examples:
            framing.write(stream, tf_example.serialize(example))


def resume(out, **changes):
    return orl.train(
        changes.pop("algorithm", None), changes.pop("data", None), out=out, resume=True, **changes
    )


def steps_saved(run):
    return [int(path.name[5:]) for path in sorted((run / "checkpoints").glob("step-*"))]


def records(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


class Dropping(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.width = width
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.5)
        )

    def forward(self, obs):
        return self.layers(obs)


def steps_by_action(episodes):
    return {
        action: (episode, t) for episode in episodes for t, action in enumerate(episode.actions)
    }


def stacked(episode, t):
    return np.concatenate([episode.obs[s] if s >= 0 else np.zeros(3) for s in range(t - 2, t + 1)])


def frame_episodes(part):
    """Five episodes of 32x32 frames. A frame's first two pixels give its unique action."""
    episodes = []
    for number in range(5 * part, 5 * part + 5):
        actions = np.arange(50 * number, 50 * number + 50)
        obs = np.full((50, 32, 32), number, np.uint8)
        obs[:, 0, 0], obs[:, 0, 1] = divmod(actions, 256)
        rewards = np.float32(actions % 3)
        episodes.append(
            orl.Episode(obs=obs, actions=actions, rewards=rewards, terminated=True, id=number)
        )
    return episodes


def write_frames(folder, parts=4):
    for part in range(parts):
        rows = step_rows(frame_episodes(part))
        for row in rows:
            row["obs"] = imagecodecs.png_encode(np.uint8(row["obs"]))
        write_parquet(folder / f"{part}.parquet", without(rows, "next_obs"))
    return folder


def assert_frames_fit_actions(batches, steps=1000):
    """For one pass over `write_frames`."""
    batch = joined(batches)
    first_pixels = batch["obs"].reshape(steps, -1)[:, :2].astype(int)
    np.testing.assert_array_equal(first_pixels @ [256, 1], batch["action"])
    assert sorted(batch["action"]) == list(range(steps))


class CountingFileSystem(LocalFileSystem):
    """The local disk. It counts the bytes that are read through it."""

    cachable = False
    bytes_read = 0

    def _open(self, path, mode="rb", **options):
        filesystem = self

        class CountingFile(io.FileIO):
            def read(self, size=-1):
                content = super().read(size)
                filesystem.bytes_read += len(content)
                return content

            def readinto(self, buffer):
                count = super().readinto(buffer)
                filesystem.bytes_read += count
                return count

        return CountingFile(path)
