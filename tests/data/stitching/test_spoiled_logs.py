"""Clean logs, spoiled as people spoil them, give the clean episodes or a stop that leads there."""

import dataclasses
import os
import shlex
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import train

import offline_rl as orl

SEEDS = range(int(os.environ.get("SPOIL_SEEDS", 4)))
CLOCKS = {
    "step": lambda t, day: t,
    "step_number": lambda t, day: t + 1,
    "date": lambda t, day: day.strftime("%Y-%m-%d"),
    "order_date": lambda t, day: day.strftime("%d/%m/%Y"),
    "timestamp": lambda t, day: day.astype("M8[s]").astype(int),
}


@dataclasses.dataclass
class Log:
    """`needs` are the marks that it has for sure. It has each of the others by chance."""

    rng: np.random.Generator
    needs: set
    lacks: set

    def __post_init__(self):
        rng = self.rng
        marks = {"id", "clock", "done", "next"}
        self.marks = self.needs | {m for m in sorted(marks - self.lacks) if rng.integers(2)}
        if not self.marks & {"id", "done"}:
            self.marks.add("done")
        self.clock = str(rng.choice(list(CLOCKS)))
        # Without flags, episodes of many lengths would be a question of their own.
        count = int(rng.integers(12, 30))
        self.lengths = rng.integers(4, 40, count) if "done" in self.marks else np.full(count, 9)
        self.is_discrete = bool(rng.integers(2)) and "vectors" not in self.needs
        self.episodes = [self.episode(number) for number in range(count)]

    def episode(self, number):
        rng, steps = self.rng, self.lengths[number]
        t = np.arange(steps)
        obs = rng.normal(size=(steps + 1, 2)).round(4)
        rows = {"x": number, "obs_0": obs[:-1, 0], "obs_1": obs[:-1, 1]}
        if self.is_discrete:
            rows["action"] = rng.integers(3, size=steps)
        else:
            rows |= {f"action_{i}": rng.normal(size=steps).round(4) for i in range(2)}
        rows["reward"] = rng.integers(1, 99, steps) / 8
        # These are just columns.
        rows |= {name: rng.integers(2, size=steps) for name in ("last_minute", "action_valid")}
        rows |= {
            "player": rng.choice(["ann", "bo"], steps),
            "item_id": rng.integers(99, size=steps),
        }
        days = pd.DatetimeIndex(np.datetime64("2024-01-13") + self.lengths[:number].sum() + t)
        known = {
            "id": {"episode_id": number},
            "clock": {self.clock: CLOCKS[self.clock](t, days)},
            "done": {"done": (t == steps - 1) * 1},
            "next": {"next_obs_0": obs[1:, 0], "next_obs_1": obs[1:, 1]},
        }
        for mark in sorted(self.marks & known.keys()):
            rows |= known[mark]
        return pd.DataFrame(rows)

    @property
    def table(self):
        return pd.concat(self.episodes, ignore_index=True)

    def each(self, change):
        return pd.concat(map(change, self.episodes), ignore_index=True)

    def named(self, *stems):
        return [name for name in self.episodes[0] if name.rstrip("_01") in stems]


def with_final_row(log, rows):
    """The rows and one more, which goes on from the last one's id and clock."""
    final = rows.iloc[[-1]].assign(obs_0=9.5, obs_1=8.5)
    if "clock" in log.marks and log.clock.startswith("step"):
        final[log.clock] += 1
    return pd.concat([rows, final], ignore_index=True)


def stored_late(log, *roles, fill):
    def change(rows):
        rows = with_final_row(log, rows)
        rows[log.named(*roles)] = rows[log.named(*roles)].shift(1, fill_value=fill)
        if "done" in rows:
            rows["done"] = rows["done"].shift(1, fill_value=0)
        if "action" not in roles:
            rows.loc[len(rows) - 1, log.named("action")] = np.nan
        return rows

    return log.each(change)


def dummy_last_row(log):
    def change(rows):
        rows = with_final_row(log, rows)
        rows.loc[len(rows) - 1, log.named("action", "reward")] = 0
        if "done" in rows:
            rows["done"] = rows["done"].shift(1, fill_value=0)
        return rows

    return log.each(change)


def padded(log):
    def change(rows):
        zeros = pd.DataFrame(0, range(45 - len(rows)), rows.columns).astype({"player": str})
        return pd.concat([rows, zeros.assign(episode_id=rows.episode_id[0])])

    return log.each(change)


def half_filled(log):
    table = log.table
    return pd.concat([table, pd.DataFrame(0, range(200), table.columns).astype({"player": str})])


def twice_running(log):
    return log.table.loc[np.sort([*range(len(log.table)), *log.rng.choice(len(log.table), 5)])]


def growing_exports(log):
    table = log.table
    return [table[: len(table) // 3], table[: len(table) // 2], table]


def ids_by_file(log):
    return [part.assign(episode_id=part.x % 6) for _, part in log.table.groupby(log.table.x // 6)]


def in_turns(log):
    table = log.table.assign(worker=log.table.x % 3)
    return table.iloc[np.argsort(table.groupby("worker").cumcount(), kind="stable")]


def half_an_id(log):
    return log.table.assign(episode_id=log.table.x // 2, subject=log.table.x % 2)


def a_file_an_episode(log):
    return list(log.episodes)


def flipped(log, name):
    return log.table.assign(done=1 - log.table.done).rename(columns={"done": name})


# How a log is spoiled, the marks without which nothing could show that, and those it cannot have.
SPOILS = {
    "newest first": (lambda log: log.table[::-1], "clock", ""),
    "newest first, by its flags": (lambda log: log.table[::-1], "id done", "clock"),
    "shuffled": (lambda log: log.table.sample(frac=1, random_state=0), "id clock", ""),
    "sorted by a column": (lambda log: log.table.sort_values("reward"), "id clock", ""),
    "workers in turns": (in_turns, "done", "id clock"),
    "an inverted flag": (lambda log: flipped(log, "done"), "done", ""),
    "not_done": (lambda log: flipped(log, "not_done"), "done", ""),
    "game_over": (lambda log: log.table.rename(columns={"done": "game_over"}), "done", ""),
    "an id of another name": (
        lambda log: log.table.rename(columns={"episode_id": "session"}), "id", "done next",
    ),
    "half an id": (half_an_id, "id", ""),
    "ids that start again": (ids_by_file, "id", ""),
    "a file an episode": (a_file_an_episode, "", ""),
    "an agent who serves": (lambda log: log.table.rename(columns={"player": "agent"}), "id", ""),
    "all late": (lambda log: stored_late(log, "action", "reward", fill=0), "", "next"),
    "all late, with gaps": (
        lambda log: stored_late(log, "action", "reward", fill=np.nan), "", "next",
    ),
    "late rewards": (lambda log: stored_late(log, "reward", fill=0), "", "next"),
    "a dummy last action": (dummy_last_row, "vectors", "next"),
    "padded episodes": (padded, "id", "clock"),
    "a half-filled buffer": (half_filled, "", "clock"),
    "a copied file": (lambda log: [log.table, log.table[log.table.x > 5]], "id", ""),
    "exports that grow": (growing_exports, "id", ""),
    "rows twice running": (twice_running, "id clock", ""),
}  # fmt: skip


def saved(tables, folder, rng):
    folder.mkdir()
    is_csv = rng.integers(2)
    for number, table in enumerate(tables if isinstance(tables, list) else [tables]):
        table = table.drop(columns="x").reset_index(drop=True)
        if is_csv:
            table.to_csv(folder / f"log_{number}.csv", index=False)
        else:
            table.to_parquet(folder / f"log_{number}.parquet")
    return folder


def content(data):
    """What is learned from. A spoiled log may have gained its final observations."""
    return sorted(
        (e.obs[: len(e)].tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminated)
        for e in data.episodes()
    )


def readings(cli, folder, flags=(), depth=2):
    """The flags of each way to answer the questions, as the messages offer them."""
    code, out, error = cli("inspect", folder, *flags)
    assert code == 0, error
    offers = [line.rpartition(", add ")[2] for line in out.splitlines() if "  If " in line]
    if "This stops" not in out:
        yield flags
    for offer in offers if depth else ():
        yield from readings(cli, folder, (*flags, *shlex.split(offer)), depth - 1)


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_spoiled_log_gives_the_clean_episodes_or_flags_that_do(tmp_path, cli, spoil, seed):
    change, needs, lacks = SPOILS[spoil]
    rng = np.random.default_rng([seed, list(SPOILS).index(spoil)])
    log = Log(rng, set(needs.split()), set(lacks.split()))

    clean = orl.read(saved(log.table, tmp_path / "clean", rng))
    assert orl.inspect(clean)["warnings"] == []
    expected = content(clean)
    assert sorted(len(episode[0]) for episode in expected) == sorted(log.lengths)

    folder = saved(change(log), tmp_path / "spoiled", rng)
    for number, flags in enumerate(readings(cli, folder)):
        assert cli("convert", folder, "--out", tmp_path / str(number), *flags)[0] == 0
        if content(orl.read(tmp_path / str(number))) == expected:
            return
    pytest.fail(f"{log.marks}, {log.clock}: {cli('inspect', folder)[1]}")


@pytest.mark.parametrize("seed", range(6))
def test_a_clean_log_trains_with_no_stop_and_no_warning(tmp_path, seed):
    rng = np.random.default_rng(seed)
    data = orl.read(saved(Log(rng, set(), set()).table, tmp_path / "log", rng))
    with warnings.catch_warnings():
        warnings.simplefilter("error", orl.OfflineRLWarning)
        assert train(orl.IQL(), data, tmp_path / "run", steps=2).steps == 2
