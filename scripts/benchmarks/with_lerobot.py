"""LeRobot's own dataset, with its default decoder, in a DataLoader."""

from pathlib import Path

import timing
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from timing import BATCH, Result
from torchvision.transforms import v2


def lerobot(folder: Path) -> Result:
    """It decodes anew for every sample, so a few batches tell the rate of any number of passes."""
    offsets = {"observation.image": [-0.1, 0], "action": [step / 10 for step in range(16)]}
    dataset = LeRobotDataset("local/pusht", root=folder, delta_timestamps=offsets)
    # Without workers and on one thread, it takes the least CPU time.
    torch.set_num_threads(1)
    batches = iter(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True))
    frames = (255 * next(batches)["observation.image"]).round().byte()
    return timing.repeat(lambda: next(batches), BATCH, seconds=15) | timing.pixels(frames)


def cameras(folder: Path) -> Result:
    offsets = {f"observation.images.{name}": [-1 / 30, 0] for name in ("front", "wrist")}
    dataset = LeRobotDataset(
        "local/cameras", folder, delta_timestamps=offsets, image_transforms=v2.Resize((224, 224))
    )
    torch.set_num_threads(1)
    size = BATCH // 8
    batches = iter(torch.utils.data.DataLoader(dataset, size, shuffle=True))
    return timing.repeat(lambda: next(batches), size, seconds=15)


if __name__ == "__main__":
    timing.main(globals())
