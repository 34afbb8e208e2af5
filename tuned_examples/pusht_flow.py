"""A flow policy on the human PushT demonstrations of Diffusion Policy (Chi et al. 2023).

--data is their LeRobot folder, or without --pictures an NPZ with state, action and episode_ends.
"""

import argparse
import math
from dataclasses import dataclass

import common
import pusht_task
import torch
from torch import Tensor

import offline_rl as orl
from offline_rl.connectors import Connector, FrameStack, NormalizeObs, RandomShift, RelativeActions

GOAL, GOAL_ANGLE = 256, math.pi / 4


def turned(vectors: Tensor, angle: Tensor) -> Tensor:
    x, y = vectors.unbind(1)
    return torch.stack([angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y], 1)


@dataclass(frozen=True)
class MovesAlongBlock(Connector):
    """Actions as moves of the agent along the block's axes. A push is then the same anywhere."""

    column = "action"
    reads = {"action": 0, "obs": 0}  # noqa: RUF012

    def __call__(self, action: Tensor, obs: Tensor) -> Tensor:
        return turned(action - obs[:, :2], -obs[:, 4])

    def inverse(self, move: Tensor, obs: Tensor) -> Tensor:
        return turned(move, obs[:, 4]) + obs[:, :2]


def seen_from_block(obs: Tensor) -> Tensor:
    """For two stacked states: where the agent and the goal are, and what has just moved."""
    before, now = obs[:, :5], obs[:, 5:]
    agent, block, angle = now[:, :2], now[:, 2:4], now[:, 4]
    vectors = [GOAL - block, agent - block, agent - before[:, :2], block - before[:, 2:4]]
    goal, *others = [turned(vector, -angle) for vector in vectors]
    error = angle - GOAL_ANGLE
    # The last few pixels and degrees decide the score, so they get features of their own.
    fine_error = (5 * error.sin()).tanh() * (error.cos() > 0)
    angles = torch.stack([error.sin(), error.cos(), fine_error, (angle - before[:, 4]).sin()], 1)
    return torch.cat([goal, (goal / 20).tanh(), *others, angles], 1)


@dataclass(frozen=True)
class AroundAgent(Connector):
    """A picture centred on the agent: sharp nearby, and coarser out to the walls."""

    column = "obs/pixels"
    reads = {"obs/pixels": 0, "obs/agent_pos": 0}  # noqa: RUF012

    def __call__(self, pixels: Tensor, agent: Tensor) -> Tensor:
        ticks = torch.linspace(-1, 1, 64, device=agent.device)
        offsets = torch.stack(torch.meshgrid(2 * [0.6 * ticks + 0.8 * ticks**3], indexing="xy"), -1)
        grid = (2 * agent / pusht_task.SIDE - 1)[:, None, None] + offsets
        view = torch.nn.functional.grid_sample(
            pixels.float(), grid, padding_mode="border", align_corners=False
        )
        return view.round().to(torch.uint8)


ON_STATE = {
    "connectors": [MovesAlongBlock(), FrameStack(2, pad="first"), seen_from_block, NormalizeObs()],
    "model": orl.Model(hidden=()),
}
ON_PICTURES = {
    "connectors": [
        RelativeActions("obs/agent_pos"),
        AroundAgent(),
        FrameStack(2, pad="first", column="obs/agent_pos"),
        RandomShift(1),
        NormalizeObs(),
    ],
    "model": orl.Model(convs=((24, 4, 2, 1), (32, 4, 2, 1), (64, 4, 2, 1), (32, 3, 1)), hidden=()),
}


def main(flags: argparse.Namespace) -> float:
    data = pusht_task.demonstrations(flags.data, flags.episodes, flags.pictures)
    steps = flags.steps or (20_000 if flags.pictures else 12_000)
    # At the higher rate, every ReLU of the CNN dies.
    tuned = {"lr": 5e-4, "batch_size": 64, "draws": 4} if flags.pictures else {"lr": 2e-3}
    flow = orl.Flow(weight_decay=0.01, decay_steps=steps, **tuned)
    settings = {"chunk": 16, "play": 8, "ema": 0.999, "holdout": 0, "checkpoint_every": 2000}
    settings |= ON_PICTURES if flags.pictures else ON_STATE
    policy = orl.train(flow, data, out=flags.out, steps=steps, seed=flags.seed, **settings).policy
    if not pusht_task.can_play():
        print(f"To score the policy, install the environment: {pusht_task.INSTALL}")
        return math.inf
    played = orl.evaluate(
        policy, lambda: pusht_task.make_env(flags.pictures), episodes=flags.eval_episodes
    )
    print(f"Flow scores {played['return_mean']:.3f} over {flags.eval_episodes} episodes.")
    return played["return_mean"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, metavar="PATH")
    parser.add_argument("--out", required=True, metavar="RUN")
    parser.add_argument("--episodes", type=int, help="train on only the first so many")
    parser.add_argument("--pictures", action="store_true", help="from the camera and the agent")
    parser.add_argument("--steps", type=int, help="updates")
    parser.add_argument("--eval-episodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(min_return=None, stop_return=None)
    flags = parser.parse_args()
    common.run(main, flags, score=0.55 if flags.pictures else 0.88)
