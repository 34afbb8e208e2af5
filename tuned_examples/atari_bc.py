"""BC on any of RL Unplugged's Atari games, with several seeds. It ends in a table and a plot.

With no --data, it records the built-in players of Pong and Breakout, and for other games it
downloads a shard of RL Unplugged. In --data, {game} stands for each game's name.
"""

import argparse
import itertools
import math
from typing import Any

import common
from atari_scores import RANDOM_AND_HUMAN
from pong_bc import BATCH_SIZE, CHAIN, MODEL

import offline_rl as orl

# Its transitions are shuffled, so each of its 100 shards is a fair sample.
PUBLISHED = "rlu://atari/{game}/run_1"
HAVE_EXPERTS = ("Pong", "Breakout")
# No reward in these games is larger than 1, so clipping changes nothing.
UNIT_REWARDS = ("Enduro", "Freeway", "IceHockey", "Pong", "Robotank")


def env_of(game: str) -> str:
    return f"ALE/{game}-v5"


def data_of(game: str, flags: argparse.Namespace) -> orl.Dataset:
    if not flags.data and game in HAVE_EXPERTS:
        recording = common.recorded(flags, env_of(game), f"{game.lower()}-expert", epsilon=0.01)
        return orl.read(recording, engine=flags.engine)
    paths = [path.replace("{game}", game) for path in flags.data or [PUBLISHED]]
    shards = (flags.shards or 1) if paths[0].startswith("rlu://") else None
    return orl.read(paths, engine=flags.engine, shards=shards)


def own_score(game: str, data: orl.Dataset) -> float | None:
    """The mean score of the data's episodes, if the data has the game's own rewards."""
    found = orl.inspect(data)
    if not (found["time_ordered"] and found["returns"]):
        print(f"The data of {game} has no whole episodes with rewards, so no score of its own.")
        return None
    mean = float(found["returns"]["mean"])
    if game in UNIT_REWARDS or any(abs(e.rewards).max() > 1 for e in itertools.islice(data, 20)):
        return mean
    print(
        f"The data of {game} has no reward above 1, as if clipped. Its mean return is {mean:.1f}."
    )
    return None


def main(flags: argparse.Namespace) -> float:
    """Gives the mean score of the game where it is lowest."""
    games = list(dict.fromkeys(flags.games))
    if flags.data and len(games) > 1 and not all("{game}" in path for path in flags.data):
        raise orl.UserError("With several games, write {game} in --data where the name goes.")
    data = {game: data_of(game, flags) for game in games}
    references = {}
    for game in games:
        random, human = RANDOM_AND_HUMAN[game]
        references[game] = {"low": random, "high": human, "logged": own_score(game, data[game])}

    algorithm = orl.BC(batch_size=BATCH_SIZE, weight_decay=0.1, decay_steps=flags.steps)
    shared = ("out", "steps", "seed", "eval_episodes", "memory_budget", "stream", "num_learners")
    settings: dict[str, Any] = {name: getattr(flags, name) for name in shared}
    settings |= {"connectors": CHAIN, "model": MODEL, "stop_return": flags.stop_return}
    if len(games) * flags.seeds > 1:
        envs = {game: env_of(game) for game in games}
        rows = orl.sweep(
            algorithm, data, env=envs, seeds=flags.seeds, references=references, **settings
        )
        print(
            f"Normalised scores are 0 for random play and 1 for a person. See {flags.out}/sweep.png"
        )
        return min(row["metrics"].get("return_mean", {"mean": -math.inf})["mean"] for row in rows)

    (game,) = games
    score = orl.train(algorithm, data[game], env=env_of(game), **settings).metrics["return_mean"]
    random, human, logged = references[game].values()
    print(f"BC scores {score:.1f} in {game}, over {flags.eval_episodes} episodes.")
    if random is not None and human is not None:
        print(f"Normalised, that is {(score - random) / (human - random):.2f}. A person has 1.")
    if logged is not None:
        print(f"The data's own episodes score {logged:.1f}.")
    return score


if __name__ == "__main__":
    parser = common.parser(__doc__, steps=25_000, record_steps=250_000)
    parser.add_argument("games", nargs="+", metavar="GAME", choices=list(RANDOM_AND_HUMAN))
    parser.add_argument("--seeds", type=int, default=1, help="how many, counted from --seed")
    parser.set_defaults(eval_episodes=30)
    common.run(main, parser.parse_args(), score=-math.inf)
