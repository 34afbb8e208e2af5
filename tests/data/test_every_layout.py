"""Random episodes, saved in each layout with random habits, come back as they were."""

import csv
import dataclasses
import itertools
import json
import os

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_parquet

import offline_rl as orl
from offline_rl.core.episodes import Episodes
from offline_rl.data.source import ReadRequest

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
NAMES = {
    "obs": ["obs", "observation", "observations", "State"],
    "next_obs": ["next_obs", "new_obs", "next_observations"],
    "action": ["action", "actions", "act"],
    "reward": ["reward", "Rewards", "rew"],
    "terminated": ["terminated", "terminals", "terminateds"],
    "truncated": ["truncated", "timeouts"],
    "episode_id": ["episode", "eps_id", "Episode ID", "traj_id"],
    "t": ["t", "step", "timestep"],
    "episode_start": ["is_first", "episode_starts"],
}
# The columns that mark the episodes, besides the end flags.
MARKS = [(), ("episode_id",), ("t",), ("episode_id", "t"), ("episode_start",)]


@dataclasses.dataclass
class Case:
    """Every episode ends with a flag, and has its final observation."""

    rng: np.random.Generator
    folder: object

    def __post_init__(self):
        rng = self.rng
        self.names = {role: str(rng.choice(names)) for role, names in NAMES.items()}
        self.marks = MARKS[rng.integers(len(MARKS))]
        self.has_final = bool(rng.integers(2))
        self.text_ids = bool(rng.integers(2))
        # The long ones pass every size that the first look at a file takes in.
        longest = int(rng.choice([3, 12, 900], p=[0.4, 0.4, 0.2]))
        self.episodes = []
        for _ in range(rng.integers(2, 7)):
            steps, terminated = int(rng.integers(1, longest + 1)), bool(rng.integers(2))
            episode = orl.Episode(
                obs=rng.normal(size=(steps + 1, 3)).round(4) * 10,
                actions=rng.integers(1, 4, steps),
                rewards=rng.integers(1, 99, steps) / 8,
                terminated=terminated,
                truncated=not terminated,
            )
            self.episodes.append(dataclasses.replace(episode, obs=episode.obs.round(3)))

    def columns(self, number, marks=None):
        """One episode's, under our names."""
        episode = self.episodes[number]
        t = np.arange(len(episode))
        found = {
            "obs": episode.obs[:-1],
            "action": episode.actions,
            "reward": episode.rewards,
            "terminated": (t == t[-1]) & episode.terminated,
            "truncated": (t == t[-1]) & episode.truncated,
        }
        ids = np.full(len(t), f"e{number}" if self.text_ids else number)
        known = {"episode_id": ids, "t": t, "episode_start": t == 0}
        found |= {name: known[name] for name in (self.marks if marks is None else marks)}
        return found | ({"next_obs": episode.obs[1:]} if self.has_final else {})

    def named(self, columns):
        order = self.rng.permutation(list(columns))
        return {self.names[role]: columns[role] for role in order}

    def flat(self):
        parts = [self.columns(number) for number in range(len(self.episodes))]
        return self.named({role: np.concatenate([p[role] for p in parts]) for role in parts[0]})

    def files_of_rows(self, ending):
        """The rows over one to three files, shuffled if they say where they belong."""
        rows = as_rows(self.flat())
        if len(self.marks) == 2 and self.rng.integers(2):
            rows = [rows[index] for index in self.rng.permutation(len(rows))]
        cuts = np.unique([0, *self.rng.integers(len(rows), size=self.rng.integers(3)), len(rows)])
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            yield self.folder / f"part-{4 * number + 2}.{ending}", rows[start:stop]


def as_rows(columns):
    lists = [column.tolist() for column in columns.values()]
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def write_csv(path, rows, above="", **dialect):
    with path.open("w", newline="") as stream:
        stream.write(above)
        writer = csv.DictWriter(stream, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)


def spread(row):
    cells = {}
    for name, value in row.items():
        is_vector = isinstance(value, list)
        cells |= {f"{name}_{i}": x for i, x in enumerate(value)} if is_vector else {name: value}
    return cells


def parquet_rows(case):
    for path, rows in case.files_of_rows("parquet"):
        write_parquet(path, rows)


def json_lines(case):
    for path, rows in case.files_of_rows("jsonl"):
        path.write_text("\n".join(map(json.dumps, rows)))


def json_document(case):
    for path, rows in case.files_of_rows("json"):
        path.write_text(json.dumps(rows, indent=[None, 0, 2][case.rng.integers(3)]))


def plain_csv(case):
    above = str(case.rng.choice(["", "Export of 3 May, 2024\n\n", "# "]))
    for path, rows in case.files_of_rows("csv"):
        write_csv(path, list(map(spread, rows)), above, delimiter=case.rng.choice(list(",;\t|")))


def csv_with_decimal_commas(case):
    def cell(value):
        return f"{value:.4f}".replace(".", ",") if isinstance(value, float) else value

    for path, rows in case.files_of_rows("csv"):
        cells = [{name: cell(value) for name, value in spread(row).items()} for row in rows]
        write_csv(path, cells, str(case.rng.choice(["", "sep=;\n"])), delimiter=";")


def csv_with_printed_arrays(case):
    printers = [
        lambda values: str(np.array(values)),
        lambda values: repr(np.array(values)),
        lambda values: str(tuple(values)),
        lambda values: str(list(map(np.float64, values))),
        lambda values: f"tensor({values},\n   dtype=torch.float64)",
    ]
    printer = printers[case.rng.integers(len(printers))]

    def cell(value):
        with np.printoptions(precision=8, suppress=True):
            return printer(value) if isinstance(value, list) else value

    for path, rows in case.files_of_rows("csv"):
        write_csv(path, [{name: cell(value) for name, value in row.items()} for row in rows])


def csv_with_final_rows(case):
    case.has_final = False
    rows = []
    for number, episode in enumerate(case.episodes):
        own = as_rows(case.columns(number))
        final = dict.fromkeys(own[-1]) | {"obs": episode.obs[-1].tolist()}
        final |= {role: value for role, value in own[-1].items() if role == "episode_id"}
        final |= {"t": len(episode)} if "t" in final else {}
        rows += [*own, final]
    case.has_final = True
    write_csv(
        case.folder / "a.csv", [spread({case.names[n]: v for n, v in r.items()}) for r in rows]
    )


def json_batches(case):
    for path, rows in case.files_of_rows("json"):
        size = int(case.rng.choice([5, 2000]))
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        batches = [{name: [row[name] for row in part] for name in part[0]} for part in parts]
        path.write_text("".join(json.dumps({"type": "SampleBatch"} | b) + "\n" for b in batches))


def nested_json(case):
    steps = [as_rows(case.named(case.columns(n))) for n in range(len(case.episodes))]
    shapes = [
        json.dumps({"env": "maze", "data": {"episodes": [{"steps": each} for each in steps]}}),
        json.dumps({f"episode_{n}": each for n, each in enumerate(steps)}, indent=1),
        json.dumps(steps),
        "\n".join(json.dumps({"seed": 1, "trajectory": each}) for each in steps),
        "\n".join(map(json.dumps, steps)),
    ]
    (case.folder / "a.json").write_text(shapes[case.rng.integers(len(shapes))])


def nested_parquet(case):
    steps = [as_rows(case.named(case.columns(n))) for n in range(len(case.episodes))]
    write_parquet(case.folder / "a.parquet", [{"steps": each} for each in steps])


def episode_rows(case):
    rows = []
    for number, episode in enumerate(case.episodes):
        columns = case.columns(number, marks=())
        if columns.pop("next_obs", None) is not None:
            columns["obs"] = episode.obs
        rows.append({name: column.tolist() for name, column in case.named(columns).items()})
    write_parquet(case.folder / "a.parquet", rows)


def hive(case):
    for number in range(len(case.episodes)):
        folder = case.folder / f"site=a%20b/{case.names['episode_id']}={number}"
        write_parquet(folder / "part-0.parquet", as_rows(case.named(case.columns(number, ()))))


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            is_text = np.asarray(array).dtype.kind == "U"
            file[name] = np.asarray(array).astype("S") if is_text else array


def flat_hdf5(case):
    group = case.rng.choice(["", "buffer/", "a/b/"])
    write_hdf5(case.folder / "a.h5", {group + name: array for name, array in case.flat().items()})


def hdf5_groups(case):
    group = case.rng.choice(["traj_", "data/demo_", "a/b/", "episode_"])
    arrays = {}
    for number, episode in enumerate(case.episodes):
        columns = case.columns(number)
        if case.has_final and number % 2:
            del columns["next_obs"]
            columns["obs"] = episode.obs
        arrays |= {f"{group}{3 * number}/{n}": a for n, a in case.named(columns).items()}
    write_hdf5(case.folder / "a.h5", arrays)


def torchrl(case):
    case.has_final = True
    case.names |= {"obs": "observation", "next_obs": "next/observation", "reward": "next/reward"}
    case.names |= {"terminated": "next/terminated", "truncated": "next/truncated"}
    arrays = case.flat()
    never = np.zeros((len(arrays["observation"]), 1), bool)
    write_hdf5(case.folder / "a.h5", arrays | {"done": never, "terminated": never})


def d3rlpy_1(case):
    case.marks = ()
    arrays = case.flat()
    terminals = arrays.pop(case.names["terminated"])
    ends = terminals | arrays.pop(case.names["truncated"])
    flags = {"terminals": np.float32(terminals), "episode_terminals": np.float32(ends)}
    write_hdf5(case.folder / "a.h5", arrays | flags | {"discrete_action": True})


def d3rlpy_2(case):
    case.has_final = False
    arrays = {"columns": ["observations", "actions"], "num_episodes": len(case.episodes)}
    for number, episode in enumerate(case.episodes):
        arrays[f"observations_{number}"] = episode.obs[:-1]
        arrays[f"actions_{number}"] = episode.actions[:, None]
        arrays[f"rewards_{number}"] = episode.rewards[:, None]
        arrays[f"terminated_{number}"] = episode.terminated
    write_hdf5(case.folder / "a.h5", arrays)


def npz(case):
    save = np.savez_compressed if case.rng.integers(2) else np.savez
    order = case.rng.choice(["C", "F"])
    save(case.folder / "a.npz", **{n: np.array(a, order=order) for n, a in case.flat().items()})


def minari_parquet(case):
    case.has_final = True
    (case.folder / "metadata.json").write_text("{}")
    for number, episode in enumerate(case.episodes):
        columns = case.columns(number, marks=())
        theirs = {"actions": "action", "rewards": "reward"}
        theirs |= {"terminations": "terminated", "truncations": "truncated"}
        padded = {
            name: np.append(columns[ours], columns[ours][:1]) for name, ours in theirs.items()
        }
        (case.folder / str(number)).mkdir()
        table = pa.table({"observations": episode.obs.tolist()} | padded)
        pq.write_table(table, case.folder / f"{number}/part-0.parquet")


def data_frame(case):
    return pd.DataFrame(list(map(spread, as_rows(case.flat()))))


LAYOUTS = [
    parquet_rows, json_lines, json_document, plain_csv, csv_with_decimal_commas,
    csv_with_printed_arrays, csv_with_final_rows, json_batches, nested_json, nested_parquet,
    episode_rows, hive, flat_hdf5, hdf5_groups, torchrl, d3rlpy_1, d3rlpy_2, npz, minari_parquet,
    data_frame,
]  # fmt: skip


def content(episode, final=True):
    obs = np.asarray(episode.obs, float)[: len(episode) + final]
    values = obs.round(4).tolist(), episode.actions.tolist(), episode.rewards.tolist()
    return (*values, episode.terminated, episode.truncated)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_episodes_come_back_as_they_were(tmp_path, layout):
    seeds = range(int(os.environ.get("LAYOUT_SEEDS", 10)))
    refusals = []
    for seed in seeds:
        case = Case(np.random.default_rng([seed, LAYOUTS.index(layout)]), tmp_path / str(seed))
        case.folder.mkdir()
        table = layout(case)
        expected = sorted(content(episode, case.has_final) for episode in case.episodes)
        try:
            data = orl.read(case.folder if table is None else table)
            assert sorted(map(content, data.episodes())) == expected, f"seed {seed}"
        except orl.DataError as error:
            refusals.append(f"seed {seed}: {error}")
            continue
        # Other passes parse the files again, in blocks of other sizes.
        data._source.release()
        blocks = data._source.map(
            request=ReadRequest(block_bytes=int(case.rng.choice([900, 9000])))
        )
        assert sorted(map(content, Episodes.concat(list(blocks)))) == expected, f"seed {seed}"
    assert len(refusals) <= len(seeds) / 10, refusals
