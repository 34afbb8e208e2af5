import pytest
from helpers import assert_same_episodes, random_episodes, step_rows, write_parquet

import offline_rl as orl

EPISODES = random_episodes(0, final=True)
ROWS = step_rows(EPISODES)


@pytest.mark.ray
def test_to_ray_and_back_and_any_ray_dataset(tmp_path):
    import ray.data

    orl.init_ray()
    on_ray = orl.read(write_parquet(tmp_path / "a.parquet", ROWS)).to_ray()
    assert on_ray.count() == len(EPISODES)
    assert_same_episodes(orl.from_ray(on_ray).episodes(), EPISODES)
    shuffled = ray.data.from_items(ROWS, override_num_blocks=3).random_shuffle(seed=0)
    assert_same_episodes(orl.from_ray(shuffled).episodes(), EPISODES)
