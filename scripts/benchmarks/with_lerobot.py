"""LeRobot's own dataset, with its default decoder, in a DataLoader."""

from pathlib import Path

import timing
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from timing import BATCH, Result


def lerobot(folder: Path) -> Result:
    """It decodes anew for every sample, so a few batches tell the rate of any number of passes."""
    offsets = {"observation.image": [-0.1, 0], "action": [step / 10 for step in range(16)]}
    dataset = LeRobotDataset("local/pusht", root=folder, delta_timestamps=offsets)
    # Without workers and on one thread, it takes the least CPU time.
    torch.set_num_threads(1)
    batches = iter(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True))
    frames = (255 * next(batches)["observation.image"]).round().byte()
    return timing.repeat(lambda: next(batches), BATCH, seconds=15) | timing.pixels(frames)


if __name__ == "__main__":
    timing.main(globals())
