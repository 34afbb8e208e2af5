"""Arrow's view types, which Polars hands over."""

import pyarrow as pa

import offline_rl as orl


def categories(*labels):
    indices = pa.array(range(len(labels)), pa.uint32())
    return pa.DictionaryArray.from_arrays(indices, pa.array(labels, pa.string_view()))


def test_categories_and_nested_text_are_read():
    obs = pa.array([{"site": "north"}, {"site": "south"}], pa.struct({"site": pa.string_view()}))
    table = pa.table({"obs": obs, "action": categories("call", "wait")})
    (episode,) = orl.read(table).episodes()
    assert list(episode.obs["site"]) == ["north", "south"]
    assert list(episode.actions) == ["call", "wait"]
