"""Makes the benchmarks' files, once, in the cache."""

import functools
import json
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from filelock import FileLock

import offline_rl as orl
from offline_rl.data import writing
from offline_rl.data.storage.files import cache_folder

HOME = cache_folder() / "benchmarks"
PONG_STEPS, ROWS_A_FILE = 200_000, 50_000


def cached(make: Callable[[Path, int], None]) -> Callable[[int], Path]:
    def folder(steps: int) -> Path:
        done, partial = HOME / f"{make.__name__}-{steps}", HOME / f"{make.__name__}-{steps}.partial"
        HOME.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{done}.lock"):
            if not done.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                make(partial, steps)
                partial.rename(done)
        return done

    return folder


@cached
def episode_shards(folder: Path, steps: int) -> None:
    """Real play, with PNGs from libpng."""
    workers = os.cpu_count() or 1
    orl.record(
        "ALE/Pong-v5", folder, policy="pong-expert", steps=steps, epsilon=0.01, workers=workers
    )


@cached
def transition_shards(folder: Path, steps: int) -> None:
    blocks = orl.read(episode_shards(steps))._source.map()
    writing.write(
        blocks,
        folder,
        format="tfrecord",
        layout="transitions",
        spaces={},
        overwrite=False,
        shard_steps=steps // 10,
    )


@cached
def repeated_shards(folder: Path, steps: int) -> None:
    """Copies of the same recording, since playing millions of steps takes hours."""
    recorded = min(steps, PONG_STEPS)
    for copy in range(steps // recorded):
        shutil.copytree(episode_shards(recorded), folder / str(copy))


@cached
def pong_arrays(folder: Path, steps: int) -> None:
    episodes = list(orl.read(episode_shards(steps)).episodes())
    np.save(folder / "obs.npy", np.concatenate([episode.obs for episode in episodes]))
    np.save(folder / "action.npy", np.concatenate([episode.actions for episode in episodes]))
    np.save(folder / "episode.npy", np.repeat(np.arange(len(episodes)), list(map(len, episodes))))


@cached
def pong_parquet(folder: Path, steps: int) -> None:
    """Transitions as a table, which is how RLlib's own Pong benchmark reads them."""
    blank = imagecodecs.png_encode(np.zeros((84, 84), np.uint8))
    for number, episode in enumerate(orl.read(episode_shards(PONG_STEPS)).episodes()):
        frames = [blank] * 3 + [imagecodecs.png_encode(frame) for frame in episode.obs]
        count = min(steps, len(episode))
        table = {
            "o_t": pa.array([frames[t : t + 4] for t in range(count)]),
            "a_t": episode.actions[:count],
            "r_t": episode.rewards[:count],
            "d_t": np.float32(np.arange(count) < len(episode) - 1),
            "episode_id": np.full(count, number),
        }
        pq.write_table(pa.table(table), folder / f"{number}.parquet")
        if not (steps := steps - count):
            return


@cached
def cartpole_rows(folder: Path, steps: int) -> None:
    envs, rng = gym.make_vec("CartPole-v1", 100), np.random.default_rng(0)
    for number, done in enumerate(range(0, steps, ROWS_A_FILE)):
        obs, rows, count = envs.reset(seed=number)[0], [], min(ROWS_A_FILE, steps - done)
        for _ in range(count // 90):
            actions = np.int64((obs @ [0.1, 0.4, 3.0, 1.0] > 0) ^ (rng.random(100) < 0.2))
            rows.append((obs, actions, *envs.step(actions)[:4]))
            obs = rows[-1][2]
        # Each environment's steps in a row. The step that only resets one has no reward.
        columns = [
            np.stack(column, 1).reshape(-1, *column[0].shape[1:])
            for column in zip(*rows, strict=True)
        ]
        columns[5][len(rows) - 1 :: len(rows)] = True
        obs, actions, new_obs, rewards, terminated, truncated = (
            c[columns[3] > 0][:count] for c in columns
        )
        ends = terminated | truncated
        table = {
            "obs": pa.array(obs.tolist(), pa.list_(pa.float32())),
            "new_obs": pa.array(new_obs.tolist(), pa.list_(pa.float32())),
            **{
                "actions": actions,
                "rewards": rewards,
                "terminateds": terminated,
                "truncateds": truncated,
            },
            "eps_id": done + np.cumsum(ends) - ends,
        }
        pq.write_table(pa.table(table), folder / f"{number}.parquet")


def _cartpole_tables(steps: int) -> Iterator[pa.Table]:
    files = sorted(cartpole_rows(steps).iterdir(), key=lambda file: int(file.stem))
    return map(pq.read_table, files)


@cached
def cartpole_csv(folder: Path, steps: int) -> None:
    """One file, with a column for each number."""
    with (folder / "steps.csv").open("wb") as stream:
        for number, table in enumerate(_cartpole_tables(steps)):
            columns = {}
            for name in table.column_names:
                if pa.types.is_list(table[name].type):
                    columns |= {f"{name}_{i}": pc.list_element(table[name], i) for i in range(4)}
                else:
                    columns[name] = table[name]
            options = pyarrow.csv.WriteOptions(include_header=number == 0)
            pyarrow.csv.write_csv(pa.table(columns), stream, options)


@cached
def small_files(folder: Path, steps: int) -> None:
    """A Parquet file for each episode of 200 steps."""
    rng = np.random.default_rng(0)
    t = np.arange(200)
    for number in range(steps // len(t)):
        obs = pa.FixedSizeListArray.from_arrays(rng.standard_normal(4 * len(t), np.float32), 4)
        columns = {"episode_id": np.full(len(t), number), "t": t, "obs": obs}
        outcome = {"action": rng.integers(2, size=len(t)), "reward": rng.random(len(t), np.float32)}
        table = pa.table(columns | outcome | {"terminated": t == t[-1]})
        pq.write_table(table, folder / f"episode_{number}.parquet")


@cached
def cartpole_json_lines(folder: Path, steps: int) -> None:
    with (folder / "steps.jsonl").open("w") as stream:
        for table in _cartpole_tables(steps):
            stream.writelines(json.dumps(row) + "\n" for row in table.to_pylist())


@cached
def cartpole_arrays(folder: Path, steps: int) -> None:
    table = pq.read_table(cartpole_rows(steps)).sort_by("eps_id")
    np.save(folder / "obs.npy", table["obs"].combine_chunks().flatten().to_numpy().reshape(-1, 4))
    np.save(folder / "action.npy", table["actions"].to_numpy())
    np.save(folder / "episode.npy", table["eps_id"].to_numpy())


@cached
def control_arrays(folder: Path, steps: int) -> None:
    """Random numbers in the shapes of HalfCheetah, in episodes of 1,000 steps."""
    rng = np.random.default_rng(0)
    np.save(folder / "obs.npy", rng.standard_normal((steps, 17), np.float32))
    np.save(folder / "action.npy", rng.uniform(-1, 1, (steps, 6)).astype(np.float32))
    np.save(folder / "reward.npy", rng.standard_normal(steps, np.float32))
    np.save(folder / "episode.npy", np.arange(steps) // 1000)


@functools.cache
def stack_checksums(steps: int) -> set[int]:
    obs, episode = (
        np.load(pong_arrays(steps) / f"{n}.npy", mmap_mode="r") for n in ("obs", "episode")
    )
    checksums = set()
    for frames in np.split(obs, np.flatnonzero(np.diff(episode)) + 1):
        padded = np.concatenate([np.zeros((3, 84, 84), np.uint8), frames])
        checksums |= {zlib.crc32(padded[t : t + 4]) for t in range(len(frames))}
    return checksums


@cached
def two_cameras(folder: Path, steps: int) -> None:
    import cameras

    cameras.write(folder, steps)


def pusht(steps: int) -> Path:
    """The 206 demonstrations as a LeRobot folder. It is public data, and not made here."""
    beside = Path(__file__).parents[3] / "shared" / "data" / "robots" / "pusht" / "lerobot_v30"
    folder = Path(os.environ.get("PUSHT_LEROBOT", beside)).resolve()
    if not folder.is_dir():
        sys.exit("The lerobot row needs PushT in LeRobot's format 3.0. Name it in PUSHT_LEROBOT.")
    return folder


@functools.cache
def pusht_checksums(steps: int) -> set[int]:
    """Of each frame with the one before it, from plain PyAV."""
    import av

    frames = []
    for path in sorted(pusht(steps).glob("videos/*/*/*.mp4")):
        with av.open(str(path)) as video:
            frames += [
                frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in video.decode()
            ]
    numbers = pq.read_table(pusht(steps) / "data", columns=["frame_index"])[
        "frame_index"
    ].to_numpy()
    earlier = np.arange(len(frames)) - (numbers > 0)
    return {zlib.crc32(np.ascontiguousarray([frames[e], frames[t]])) for t, e in enumerate(earlier)}
