"""Makes the weights of the Pong expert with PPO (Schulman et al. 2017) on the console's RAM.

./scripts/run.sh scripts/train_pong_expert.py
"""

import argparse
import copy
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import ale_py
import numpy as np
import torch
from ale_py import roms
from safetensors.torch import save_file
from torch import nn

from offline_rl.recording import pong_expert
from offline_rl.recording.pong_expert import HISTORY, RAM_BYTES, Weights, features, logits

WORKERS, GAMES_PER_WORKER, ROLLOUT = 2, 16, 128
GAMMA, LAMBDA = 0.99, 0.9
# Stay, fire, up, down, up and fire, down and fire. Firing on contact speeds the ball up.
# A small cost makes the expert keep still when nothing is at stake, which is easier to clone.
ACTION_COST = np.array([0, 1, 1, 1, 2, 2], np.float32) * 0.001
STEP_COST = 0.002
# A clone sees 84x84 pixels, so the expert must not depend on exact positions.
POSITION_NOISE = 0.4


class Games:
    """Emulators with sticky actions that keep playing from one rollout to the next."""

    def __init__(self, seed: int) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.rng = np.random.default_rng(seed)
        self.consoles = [ale_py.ALEInterface() for _ in range(GAMES_PER_WORKER)]
        for console in self.consoles:
            console.setInt("random_seed", int(self.rng.integers(2**31 - 1)))
            console.setFloat("repeat_action_probability", 0.25)
            console.setInt("frame_skip", 4)
            console.loadROM(roms.get_rom_path("pong"))
        self.action_set = self.consoles[0].getMinimalActionSet()
        self.positions = np.zeros((GAMES_PER_WORKER, HISTORY, len(RAM_BYTES)), np.float32)

    def observe(self) -> np.ndarray:
        return features(self.positions)

    def step(self, actions: np.ndarray) -> np.ndarray:
        points = np.zeros(GAMES_PER_WORKER, np.float32)
        self.positions = np.roll(self.positions, -1, axis=1)
        for game, console in enumerate(self.consoles):
            points[game] = console.act(self.action_set[actions[game]])
            if console.game_over():
                console.reset_game()
                self.positions[game] = 0
            self.positions[game, -1] = console.getRAM()[RAM_BYTES]
        self.positions[:, -1] += self.rng.normal(0, POSITION_NOISE, self.positions[:, -1].shape)
        return points


games_of_worker = cache(Games)


def roll_out(seed: int, weights: Weights) -> list[np.ndarray]:
    games = games_of_worker(seed)
    inputs, actions, points = [games.observe()], [], []
    for _ in range(ROLLOUT):
        scores = logits(weights, inputs[-1])
        actions.append((scores + games.rng.gumbel(size=scores.shape)).argmax(axis=1))
        points.append(games.step(actions[-1]))
        inputs.append(games.observe())
    return [np.stack(inputs), np.stack(actions), np.stack(points)]


def network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, outputs)
    )


def advantages(values: torch.Tensor, actions: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """Generalised advantage estimates, with each point as an episode of its own."""
    rewards = points - torch.from_numpy(ACTION_COST)[actions] - STEP_COST
    discounts = GAMMA * (points == 0)
    errors = rewards + discounts * values[1:] - values[:-1]
    for step in reversed(range(ROLLOUT - 1)):
        errors[step] += LAMBDA * discounts[step] * errors[step + 1]
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000, help="of 4,096 steps each")
    parser.add_argument("--seed", type=int, default=0)
    default_out = Path(pong_expert.__file__).with_name(pong_expert.WEIGHTS_FILE)
    parser.add_argument("--out", type=Path, default=default_out)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    width = features(np.zeros((1, HISTORY, len(RAM_BYTES)), np.float32)).shape[1]
    actor, critic = network(width, len(ACTION_COST)), network(width, 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], fused=True)
    pools = [ProcessPoolExecutor(1) for _ in range(WORKERS)]
    rounds, snapshots = args.rounds, []
    won = played = 0
    for round_ in range(rounds):
        remaining = 1 - round_ / (2.197 * rounds)
        optimizer.param_groups[0]["lr"] = 1e-3 * remaining
        weights = {name: value.numpy().copy() for name, value in actor.state_dict().items()}
        jobs = [
            pool.submit(roll_out, args.seed * WORKERS + i, weights) for i, pool in enumerate(pools)
        ]
        inputs, actions, points = (
            torch.from_numpy(np.concatenate(parts, axis=1))
            for parts in zip(*(job.result() for job in jobs), strict=True)
        )
        with torch.no_grad():
            values = critic(inputs).squeeze(-1)
            advantage = advantages(values, actions, points).flatten()
            target = advantage + values[:-1].flatten()
            inputs, actions = inputs[:-1].flatten(0, 1), actions.flatten()
            old_logp = torch.distributions.Categorical(logits=actor(inputs)).log_prob(actions)
            advantage = (advantage - advantage.mean()) / advantage.std()
        for _ in range(6):
            for rows in torch.randperm(len(inputs)).split(512):
                policy = torch.distributions.Categorical(logits=actor(inputs[rows]))
                ratio = (policy.log_prob(actions[rows]) - old_logp[rows]).exp()
                gain = torch.minimum(
                    ratio * advantage[rows], ratio.clamp(0.8, 1.2) * advantage[rows]
                )
                value_loss = (critic(inputs[rows]).squeeze(-1) - target[rows]).square()
                loss = (value_loss - gain - 0.01 * remaining * policy.entropy()).mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
                optimizer.step()
        won, played = won + int((points > 0).sum()), played + int((points != 0).sum())
        if (round_ + 1) % 50 == 0 or round_ + 1 == rounds:
            print(
                f"round {round_ + 1}/{rounds}: won {won / played:.1%} of {played} points",
                flush=True,
            )
            won = played = 0
            # The mean of the last few snapshots plays more steadily than any one of them.
            snapshots = [*snapshots[-3:], copy.deepcopy(actor.state_dict())]
            mean = {name: sum(s[name] for s in snapshots) / len(snapshots) for name in weights}
            save_file(mean, args.out)


if __name__ == "__main__":
    main()
