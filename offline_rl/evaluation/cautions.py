"""The warnings that evaluating one policy and comparing several have in common."""

import math

from offline_rl.core.columns import Columns
from offline_rl.evaluation import fqe
from offline_rl.evaluation.transitions import Transitions
from offline_rl.inference.policy import Policy

FEWEST_EPISODES = 10
FITTED_BEHAVIOUR = (
    "The data has no action probabilities, so a behaviour model was fitted to it. That is right "
    "only if the logger decided by what the observations hold."
)


def few_episodes(count: int, steps: int) -> list[str]:
    if count >= FEWEST_EPISODES:
        return []
    advice = ""
    if count == 1 and steps > 1:
        advice = " If each row is a decision of its own, add --time-limit 1."
    return [f"With {count} episodes, no estimate or interval can be trusted.{advice}"]


def short_fit(data: Transitions, updates: int) -> list[str]:
    needed = fqe.updates_needed(data)
    if updates >= needed:
        return []
    return [
        f"{updates:,} updates are too few for this horizon, so fqe and its interval "
        f"cannot be trusted. Give --fqe-updates {needed} (fqe_updates=)."
    ]


def trained_on(name: str, policy: Policy, table: Columns) -> list[str]:
    """A warning if the policy trained on episodes in `table`, which it is now judged on."""
    sketch = policy._provenance.trained_on
    data = policy._provenance.data
    if sketch is not None:
        share = sketch.share_of(table)
        episodes = f"about {share:.0%} of these episodes" if share else None
    else:
        # With no record of the episodes, as for single transitions, the totals have to do.
        is_same = data.get("steps") == table["length"].sum() and math.isclose(
            data["reward_sum"], table["return"].sum(), rel_tol=1e-6
        )
        episodes = "data with the same totals as this" if is_same else None
    if episodes is None:
        return []
    return [f"{name} trained on {episodes}, so it may look better than it is. Use other episodes."]
