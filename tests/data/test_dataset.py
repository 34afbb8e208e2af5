import pytest
from helpers import dataset, random_episodes

import offline_rl as orl


def test_filter_top_split_and_concatenate():
    episodes = random_episodes(0, count=20)
    data = dataset(episodes)

    def ids(chosen):
        return sorted(episode.id for episode in chosen.episodes())

    assert ids(data.top(0.1)) == sorted(
        e.id for e in sorted(episodes, key=lambda e: e.rewards.sum())[-2:]
    )
    assert ids(data.filter(lambda episode: len(episode) > 5)) == [
        e.id for e in episodes if len(e) > 5
    ]
    first, rest = data.split(0.25)
    assert len(ids(first)) == 5 and ids(first + rest) == list(range(20))


def test_sums_and_selections_count_what_their_parts_skipped(tmp_path):
    for name, cut_line in (("a", "0,2\n"), ("b", ""), ("c", "0\n0\n")):
        (tmp_path / name).write_text(f"episode,obs,action,done\n0,1,0,0\n{cut_line}1,3,1,1\n")
    a, b, c = (orl.read(tmp_path / name, skip_bad=True) for name in "abc")
    sums = a + b, b + a, a + b + c, (a + c).filter(lambda episode: True) + b
    assert [orl.inspect(data)["skipped_records"] for data in sums] == [1, 1, 3, 3]
    with pytest.warns(orl.OfflineRLWarning, match="Skipped 2 bad records"):
        list(orl.batches(orl.read(tmp_path / "c", skip_bad=True), stream=True))
