import pandas as pd
import pytest

import offline_rl as orl


@pytest.mark.filterwarnings("error")
def test_an_accent_is_the_same_however_it_is_stored():
    ids = ["Zo\u00eb", "Zoe\u0308", "Zo\u00eb", "Max", "Max"]
    table = pd.DataFrame({"episode_id": ids, "obs": [0.5, 2, 1, 7, 3], "action": [0, 1, 1, 0, 1]})
    assert sorted(len(episode) for episode in orl.read(table)) == [2, 3]
