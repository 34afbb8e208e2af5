from helpers import dataset, random_episodes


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
