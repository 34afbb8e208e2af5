"""Each format, on files that the tests make."""

import csv
import gzip
import json
import zipfile

import h5py
import imagecodecs
import msgpack
import numpy as np
import pyarrow as pa
import pytest
from helpers import assert_same_episodes, random_episodes, step_rows, without, write_parquet

import offline_rl as orl
from offline_rl.data.containers import packed, tf_example, tfrecord

EPISODES = random_episodes(0, final=True)
ROWS = step_rows(EPISODES)
RLLIB_NAMES = {
    "episode_id": "eps_id",
    "next_obs": "new_obs",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminateds",
    "truncated": "truncateds",
}


def read(path, **options):
    return list(orl.read(path, **options).episodes())


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def sample_batch(rows, pack=False):
    batch = {RLLIB_NAMES.get(name, name): [row[name] for row in rows] for name in rows[0]}
    for name in ("obs", "new_obs") if pack else ():
        batch[name] = packed.pack(np.array(batch[name], np.float32))
    return {"type": "SampleBatch", **batch}


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("wrapper", ["bare", "value", "multi-agent"])
def test_rllib_json_with_lines_that_cut_episodes(tmp_path, pack, wrapper):
    batches = [sample_batch(ROWS[start : start + 7], pack) for start in range(0, len(ROWS), 7)]
    if wrapper == "multi-agent":
        batches = [
            {"type": "MultiAgentBatch", "count": 7, "policy_batches": {"p": b}} for b in batches
        ]
    (tmp_path / "log").write_text(lines({"value": b} if wrapper == "value" else b for b in batches))
    assert_same_episodes(read(tmp_path), EPISODES)


def test_agents_that_share_an_episode_have_a_trajectory_each(tmp_path):
    first, second = (
        step_rows([orl.Episode(**vars(e) | {"id": 7})]) for e in (EPISODES[0], EPISODES[2])
    )
    rows = [row | {"agent_index": 0} for row in first] + [
        row | {"agent_index": 1} for row in second
    ]
    batch = sample_batch(sorted(without(rows, "next_obs"), key=lambda row: row["t"]))
    (tmp_path / "a.json").write_text(lines([batch]))
    assert sorted(map(len, read(tmp_path))) == sorted([len(first), len(second)])


@pytest.mark.parametrize("container", ["plain", "gz", "zip", "document"])
def test_one_step_a_line(tmp_path, container):
    text, path = lines(ROWS), tmp_path / "data"
    if container == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data.json", text)
    else:
        content = (json.dumps(ROWS, indent=1) if container == "document" else text).encode()
        path.write_bytes(gzip.compress(content) if container == "gz" else content)
    assert_same_episodes(read(path), EPISODES)


def test_any_schema_through_columns(tmp_path):
    names = {"obs": "x", "action": "u", "reward": "gain", "episode_id": "trial", "next_obs": "y"}
    write_parquet(
        tmp_path / "a.parquet", [{names.get(n, n): v for n, v in row.items()} for row in ROWS]
    )
    assert_same_episodes(read(tmp_path, columns=names), EPISODES)


def csv_rows():
    spread = [
        {f"{n}_{i}": x for n in ("obs", "next_obs") for i, x in enumerate(row[n])} for row in ROWS
    ]
    return [a | b for a, b in zip(spread, without(ROWS, "obs", "next_obs"), strict=True)]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "habit", ["clean", "bom", "crlf", "blank lines", "upper case", "semicolons", "TRUE", "1", "1.0"]
)
def test_text_as_people_save_it(tmp_path, kind, habit):
    spell = {"TRUE": lambda flag: str(flag).upper(), "1": int, "1.0": float}.get(habit, bool)
    rows = [
        {
            n.upper() if habit == "upper case" else n: spell(v) if isinstance(v, bool) else v
            for n, v in row.items()
        }
        for row in (csv_rows() if kind == "csv" else ROWS)
    ]
    path = tmp_path / f"data.{kind}"
    with path.open("w", newline="") as stream:
        if kind == "csv":
            writer = csv.DictWriter(
                stream,
                rows[0],
                delimiter=";" if habit == "semicolons" else ",",
                lineterminator="\n",
            )
            writer.writeheader()
            writer.writerows(rows)
        else:
            stream.write(lines(rows))
    text = path.read_text().replace("\n", {"crlf": "\r\n", "blank lines": "\n\n"}.get(habit, "\n"))
    path.write_bytes(text.encode("utf-8-sig" if habit == "bom" else "utf-8"))
    assert_same_episodes(read(path), EPISODES)


def test_csv_with_named_columns(tmp_path, cli):
    (tmp_path / "a.csv").write_text("angle,speed,push,done\n1,2,0,0\n3,4,1,1\n5,6,1,1\n")
    first, second = read(tmp_path, columns={"obs": ["speed", "angle"], "action": "push"})
    assert (first.obs.tolist(), second.actions.tolist(), first.rewards) == (
        [[2, 1], [4, 3]],
        [1],
        None,
    )
    _, out, _ = cli(
        "inspect", tmp_path, "--column", "obs=speed,angle", "--column", "action=push", "--json"
    )
    assert json.loads(out)["episodes"] == 2


def test_d4rl_with_consecutive_terminals_and_no_final_observations(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["observations"], file["actions"] = np.arange(12.0).reshape(6, 2), np.ones((6, 1))
        file["rewards"], file["infos/goal"] = np.arange(6.0)[:, None], np.ones((6, 2))
        file["terminals"], file["timeouts"] = [0.0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]
    found = [(len(e), len(e.obs), e.terminated, e.truncated) for e in read(tmp_path)]
    assert found == [
        (2, 2, True, False),
        (1, 1, True, False),
        (2, 2, False, True),
        (1, 1, False, False),
    ]


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minari(tmp_path, storage):
    folder = tmp_path / "data"
    folder.mkdir()
    box = {"type": "Box", "dtype": "float32", "shape": [3], "low": [-9] * 3, "high": [9] * 3}
    spaces = {
        "observation_space": json.dumps(box),
        "action_space": json.dumps({"type": "Discrete", "n": 99, "start": 0, "dtype": "int64"}),
    }
    (folder / "metadata.json").write_text(
        json.dumps({"data_format": storage, "total_episodes": len(EPISODES), **spaces})
    )
    for episode in EPISODES:
        last = np.arange(len(episode)) == len(episode) - 1
        series = {
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminations": last & episode.terminated,
            "truncations": last & episode.truncated,
        }
        if storage == "hdf5":
            with h5py.File(folder / "main_data.hdf5", "a") as file:
                file.create_group(f"episode_{episode.id}").update(
                    series | {"observations": episode.obs}
                )
            continue
        padded = {name: np.append(values, values.dtype.type(0)) for name, values in series.items()}
        table = pa.table(
            padded | {"observations": pa.FixedSizeListArray.from_arrays(episode.obs.ravel(), 3)}
        )
        (folder / str(episode.id)).mkdir()
        with pa.ipc.new_file(folder / str(episode.id) / "part-0.arrow", table.schema) as writer:
            writer.write_table(table)
    assert_same_episodes(read(tmp_path), EPISODES)
    assert orl.inspect(orl.read(tmp_path))["spaces"]["action"] == "Discrete(99)"


def test_rllib_episode_chunks_drop_their_lookback(tmp_path):
    def array(value):
        value = np.asarray(value)
        return {
            b"nd": bool(value.ndim),
            b"type": value.dtype.str,
            b"shape": value.shape,
            b"data": value.tobytes(),
        }

    def chunk(start, stop):
        back = min(start, 1)
        series = {
            "observations": episode.obs[start - back : stop + 1],
            "actions": episode.actions[start - back : stop],
            "rewards": episode.rewards[start - back : stop],
        }
        state = {
            name: {"data": list(map(array, rows)), "lookback": back}
            for name, rows in series.items()
        }
        ends = {
            "is_terminated": array(stop == len(episode) and episode.terminated),
            "is_truncated": array(stop == len(episode) and episode.truncated),
        }
        return {"item": msgpack.packb(state | ends | {"id_": "abc", "t_started": start})}

    episode = max(EPISODES, key=len)
    write_parquet(tmp_path / "a.parquet", [chunk(3, len(episode)), chunk(0, 3)])
    assert_same_episodes(read(tmp_path), [episode], ids=False)


def write_records(path, examples):
    with path.open("wb") as stream:
        for example in examples:
            tfrecord.write(stream, tf_example.serialize(example))


@pytest.mark.parametrize("container", ["tfrecord", "array_record"])
def test_rlds_rows_are_one_more_than_steps(tmp_path, container):
    def tensor(dtype, *shape):
        return {"tensor": {"shape": {"dimensions": shape}, "dtype": dtype, "encoding": "none"}}

    step = {
        "observation": tensor("float32", 2),
        "action": tensor("int64"),
        "reward": tensor("float32"),
        "is_first": tensor("bool"),
        "is_terminal": tensor("bool"),
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": step}}, "length": "-1"}}
    (tmp_path / "features.json").write_text(
        json.dumps(
            {"pythonClassName": "no.such.Module", "featuresDict": {"features": {"steps": steps}}}
        )
    )
    (tmp_path / "dataset_info.json").write_text(
        json.dumps({"splits": [{"name": "train", "shardLengths": ["1"]}]})
    )
    rows = {
        "observation": np.arange(6.0),
        "action": [1, 0, 9],
        "reward": [1.0, 2, 9],
        "is_first": [1, 0, 0],
        "is_terminal": [0, 0, 1],
    }
    example, shard = (
        {f"steps/{n}": np.array(v) for n, v in rows.items()},
        tmp_path / f"x-train.{container}-00000-of-00001",
    )
    if container == "tfrecord":
        write_records(shard, [example])
    else:
        writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(
            str(shard), "group_size:1"
        )
        writer.write(tf_example.serialize(example))
        writer.close()
    expected = orl.Episode(
        obs=np.arange(6.0).reshape(3, 2),
        actions=np.array([1, 0]),
        rewards=np.array([1, 2]),
        terminated=True,
    )
    assert_same_episodes(read(tmp_path), [expected])


@pytest.mark.parametrize(("separator", "actions"), [("/", [5.0, 6, 0]), (":", [0.0, 5, 6])])
def test_control_suite_and_real_world_alignment(tmp_path, separator, actions):
    rows = {
        f"observation{separator}x": [1.0, 2, 3],
        "action": actions,
        "reward": [np.nan, 7, 8],
        "discount": [0.0, 1, 1],
        "step_type": [0.0, 1, 2],
    }
    write_records(
        tmp_path / "train-00000-of-00001", [{name: np.array(v) for name, v in rows.items()}]
    )
    expected = orl.Episode(
        obs={"x": np.array([[1], [2], [3]])},
        actions=np.array([[5], [6]]),
        rewards=np.array([7, 8]),
        truncated=True,
    )
    assert_same_episodes(read(tmp_path), [expected])


def test_a_zero_discount_ends_a_transition_and_bc_leaves_the_next_frames_alone(tmp_path):
    frames = [imagecodecs.png_encode(np.full((8, 8), shade, np.uint8)) for shade in (1, 2, 3, 4)]
    shared = {"o_t": frames, "o_tp1": [b"never decoded"] * 4, "r_t": 1.0, "episode_id": -5}
    write_records(
        tmp_path / "shard", [shared | {"a_t": a, "d_t": d} for a, d in ((0, 1.0), (1, 0.0))]
    )
    assert [episode.terminated for episode in read(tmp_path)] == [False, True]
    chain = [orl.connectors.DecodePNG(), orl.connectors.FrameStack(4)]
    assert next(orl.batches(orl.read(tmp_path), connectors=chain))["obs"][0, :, 0, 0].tolist() == [
        1,
        2,
        3,
        4,
    ]


def test_a_hook_turns_blocks_into_steps(tmp_path):
    write_parquet(tmp_path / "a.parquet", [{"text": "1 0"}, {"text": "2 1"}])

    def to_steps(table):
        numbers = np.array([text.split() for text in table["text"].to_pylist()], int)
        return {"obs": numbers[:, :1], "action": numbers[:, 1]}

    (episode,) = read(tmp_path, to_steps=to_steps)
    assert (episode.obs.tolist(), episode.actions.tolist()) == ([[1], [2]], [0, 1])


def test_markers_hidden_files_and_a_readme_are_ignored(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", ROWS)
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md", "README"):
        (tmp_path / name).write_text("not data")
    assert_same_episodes(read(tmp_path), EPISODES)


@pytest.mark.ray
def test_to_ray_and_back_and_any_ray_dataset(tmp_path):
    import ray.data

    orl.init_ray()
    on_ray = orl.read(write_parquet(tmp_path / "a.parquet", ROWS)).to_ray()
    assert on_ray.count() == len(EPISODES)
    assert_same_episodes(orl.from_ray(on_ray).episodes(), EPISODES)
    shuffled = ray.data.from_items(ROWS, override_num_blocks=3).random_shuffle(seed=0)
    assert_same_episodes(orl.from_ray(shuffled).episodes(), EPISODES)
