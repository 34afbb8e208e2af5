"""Checks that RLlib, TensorFlow and LeRobot read what we write for them. It installs them."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np


def with_rllib(folder: Path) -> list[float]:
    from ray.rllib.offline.json_reader import JsonReader

    batches = list(JsonReader(str(folder)).read_all_files())
    return [
        float(sum(np.sum(b[name], dtype=np.float64) for b in batches))
        for name in ("obs", "actions", "rewards")
    ]


def with_tensorflow(folder: Path) -> list[float]:
    import tensorflow as tf

    sums = np.zeros(3)
    for record in tf.data.TFRecordDataset(list(map(str, folder.iterdir())), "GZIP"):
        features = tf.train.Example.FromString(record.numpy()).features.feature
        names = (
            ("o_t", "a_t", "r_t")
            if "o_t" in features
            else ("observations", "actions", "clipped_rewards")
        )
        frames = features[names[0]].bytes_list.value[-1 if "o_t" in features else 0 :]
        pixels = sum(int(tf.io.decode_png(frame).numpy().sum()) for frame in frames)
        sums += [
            pixels,
            sum(features[names[1]].int64_list.value),
            sum(features[names[2]].float_list.value),
        ]
    return sums.tolist()


def with_lerobot(folder: Path) -> list[float]:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/ours", root=folder)
    steps = [dataset[step] for step in range(len(dataset))]
    pixels = sum(int((255 * step["observation.image"]).round().double().sum()) for step in steps)
    return [pixels, *(sum(float(step[key]) for step in steps) for key in ("action", "next.reward"))]


def main() -> None:
    sys.path.insert(0, str(Path(__file__).with_name("benchmarks")))
    import peers

    import offline_rl as orl

    cases = [
        ("rllib", "CartPole-v1", "json", None),
        ("lerobot", "ALE/Pong-v5", "lerobot", None),
        *(
            ("tensorflow", "ALE/Pong-v5", "tfrecord", layout)
            for layout in ("episodes", "transitions")
        ),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for peer, env, format, layout in cases:
            orl.record(env, f"{folder}/{peer}-{layout}", steps=300, format=format, layout=layout)
            episodes = orl.record(
                env, f"{folder}/played", steps=300, format="parquet", overwrite=True
            ).episodes()
            played = np.sum(
                [
                    [e.obs[: len(e)].sum(dtype=np.float64), e.actions.sum(), e.rewards.sum()]
                    for e in episodes
                ],
                0,
            )
            found = peers.run(
                peer, f"with_{peer}", f"{folder}/{peer}-{layout}", script=Path(__file__).resolve()
            )
            np.testing.assert_allclose(found, played, rtol=1e-9)
            print(
                f"{peer} reads our {format} {layout or 'batches'}: the observation, action and "
                "reward sums agree."
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        print("RESULT", json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
    else:
        main()
