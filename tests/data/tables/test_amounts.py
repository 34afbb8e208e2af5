import numpy as np
import pandas as pd
import pytest
from helpers import read, train

import offline_rl as orl
from offline_rl.data.tables import amounts

WRITTEN = {
    "25%": 0.25, "12,5 %": 0.125, "$1,200.50": 1200.5, "$1,200": 1200, "$3.459": 3.459, "-$4": -4,
    "($4.00)": -4, "$-4": -4, "1.200,50 €": 1200.5, "1.200 €": 1200, "1,659 €": 1.659,
    "€ 1.200": 1200, "€1,200": 1200, "CHF 1'200.50": 1200.5, "1\xa0200 €": 1200, "₹9.5": 9.5,
    "20.75 USD": 20.75, "3.200 kg": 3.2, "-3 °C": -3, "50 km/h": 50,
}  # fmt: skip


@pytest.mark.parametrize("text", WRITTEN)
def test_an_amount(text):
    assert amounts.parse(text).number == pytest.approx(WRITTEN[text])


@pytest.mark.parametrize("text", ["1,200 kg", "SKU 12", "4G", "$", "1.2.3%", "$5 off", "12"])
def test_what_is_no_amount_or_reads_two_ways(text):
    assert amounts.parse(text) is None


def table(obs, action=("a", "b") * 2, reward=1):
    return pd.DataFrame({"obs": obs, "action": action, "reward": reward, "done": [0, 0, 0, 1]})


def test_amounts_are_numbers_in_training_and_in_acting(tmp_path):
    frame = table(["$5.00", "$1,200.50", "$7.00", "$900.00"], reward=["5%", "0", "10%", "-5%"])
    frame.to_csv(tmp_path / "log.csv", index=False)
    (episode,) = read(tmp_path / "log.csv")
    assert episode.obs.tolist() == [5, 1200.5, 7, 900]
    np.testing.assert_allclose(episode.rewards, [0.05, 0, 0.1, -0.05])
    policy = train(orl.BC(lr=0.01), orl.read(frame), tmp_path / "run", steps=40).policy
    assert [policy.act({"obs": spend}) for spend in ("$6.00", "$1,000")] == ["a", "b"]


@pytest.mark.parametrize("labels", [["1 week", "1 year"], ["2 day", "express"]])
def test_doses_and_unlike_measures_stay_labels(labels):
    frame = table(labels * 2, action=["5 mg", "10 mg"] * 2)
    (episode,) = orl.read(frame).episodes()
    assert [list(episode.obs), list(episode.actions)] == [list(frame.obs), list(frame.action)]


def test_two_currencies_are_refused():
    with pytest.raises(orl.DataError, match=r"'obs': expected an amount in \$, but found '£7'"):
        list(orl.read(table(["$5", "$6", "£7", "$8"])).episodes())
