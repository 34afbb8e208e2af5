"""A small simulator of a subscription business, which logs a table as such a business would."""

import csv
import datetime
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]
# Gives an offer for each of the customers.
Manager = Callable[[list[Row]], list[str]]

MONTHS = 12
FEES = {"basic": 10.0, "family": 20.0, "business": 40.0}
CHANNELS = ("web", "store", "partner")
OFFER_COSTS = {"nothing": 0.0, "discount": 4.0, "phone call": 3.0, "training": 3.0}
COLUMNS = ("customer", "date", "plan", "channel", "hours_used", "rating", "offer", "margin", "left")


def random_manager(seed: int) -> Manager:
    """The manager whose decisions are logged: half of the time an offer, whoever the customer."""
    rng = np.random.default_rng(seed)
    chances = [0.49, 0.17, 0.17, 0.17]
    return lambda customers: rng.choice(list(OFFER_COSTS), len(customers), p=chances).tolist()


def simulate(manager: Manager, customers: int, seed: int) -> Iterator[Row]:
    """Month by month, a row for each customer who is still there."""
    rng = np.random.default_rng(seed)
    plans = rng.choice(list(FEES), customers)
    channels = rng.choice(CHANNELS, customers)
    is_active = np.ones(customers, bool)
    for month in range(1, MONTHS + 1):
        # Every customer has draws every month, so that two managers meet the same luck.
        hours = rng.gamma(3, 4, customers).round(1)
        is_unhappy = rng.random(customers) < 0.25
        answers = rng.random(customers) < np.where(is_unhappy, 0.2, 0.95)
        ratings = np.where(is_unhappy, 1, 3) + rng.integers(3, size=customers)
        luck = rng.random(customers)
        active = np.flatnonzero(is_active)
        rows = [
            {
                "customer": f"C{index:05d}",
                "date": datetime.date(2024, month, 1).isoformat(),
                "plan": str(plans[index]),
                "channel": str(channels[index]),
                "hours_used": float(hours[index]),
                "rating": int(ratings[index]) if answers[index] else None,
            }
            for index in active
        ]
        for index, row, offer in zip(active, rows, manager(rows) if rows else [], strict=True):
            leaves = luck[index] < _risk_of_leaving(row, offer, is_unhappy[index])
            is_active[index] = not leaves
            margin = (0 if leaves else FEES[row["plan"]]) - OFFER_COSTS[offer]
            yield row | {"offer": offer, "margin": margin, "left": "yes" if leaves else "no"}


def _risk_of_leaving(row: Row, offer: str, is_unhappy: bool) -> float:
    """Each reason to leave has one offer that helps. Unhappy customers seldom give a rating."""
    risk = 0.01
    if is_unhappy and offer != "phone call":
        risk += 0.35
    if row["hours_used"] < 6 and offer != "training":
        risk += 0.3
    if row["channel"] == "partner" and row["plan"] != "basic" and offer != "discount":
        risk += 0.15
    return risk


def margin_a_customer(manager: Manager, customers: int, seed: int) -> float:
    return float(sum(row["margin"] for row in simulate(manager, customers, seed)) / customers)


def write_log(path: Path, customers: int, seed: int) -> None:
    """Newest first, as a report is."""
    rows = list(simulate(random_manager(seed), customers, seed))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, COLUMNS)
        writer.writeheader()
        writer.writerows(reversed(rows))
