"""Asks Ray's autoscaler for resources, and reads its answer.

Ray does not publish which nodes a cluster may add. So we ask with a placement group, which the
autoscaler either adds nodes for, or lists as infeasible. Only its version 2 answers.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.autoscaler.v2.sdk import GetClusterStatusReply
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup

Bundles = Sequence[Mapping[str, float]]
# The autoscaler looks at the cluster every five seconds.
_ANSWER_SECONDS = 60


class Answer(NamedTuple):
    """What the autoscaler last said about a placement group."""

    is_refused: bool
    starting_nodes: int
    # Why the provider gave no node, such as a quota.
    launch_failure: str | None


def is_running() -> bool:
    return bool(is_autoscaler_v2(fetch_from_server=True))


@contextlib.contextmanager
def asking_for(bundles: Bundles, placement: str) -> Iterator[PlacementGroup]:
    """Holds a placement group, which any autoscaler sees as demand, and removes it on exit."""
    group = ray.util.placement_group([dict(bundle) for bundle in bundles], placement)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def answer_for(group: PlacementGroup) -> Answer | None:
    """The autoscaler's latest answer about the group, or None if no autoscaler is running."""
    if not is_running():
        return None
    state = _status().autoscaling_state
    requested = sum(request.count for request in state.pending_instance_requests)
    failures = [request.reason for request in state.failed_instance_requests]
    return Answer(
        is_refused=_is_among(group, state.infeasible_gang_resource_requests),
        starting_nodes=requested + len(state.pending_instances),
        launch_failure=failures[-1] if failures else None,
    )


def would_provide(bundles: Bundles, placement: str = "PACK") -> bool:
    """Whether an autoscaler has room for these, or will make it. It may start nodes for them."""
    if not is_running():
        return False
    deadline = time.monotonic() + _ANSWER_SECONDS
    asked_in_version = None
    with asking_for(bundles, placement) as group:
        while not group.wait(0.5):
            status = _status()
            cluster = status.cluster_resource_state
            autoscaler = status.autoscaling_state
            is_listed = _is_among(group, cluster.pending_gang_resource_requests)
            if is_listed and asked_in_version is None:
                asked_in_version = cluster.cluster_resource_state_version
            seen_version = autoscaler.last_seen_cluster_resource_state_version
            if asked_in_version is not None and seen_version > asked_in_version:
                return not _is_among(group, autoscaler.infeasible_gang_resource_requests)
            if time.monotonic() > deadline:
                return False
    return True


def _status() -> Any:
    client = internal_kv_get_gcs_client()
    return GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=_ANSWER_SECONDS))


def _is_among(group: PlacementGroup, requests: Sequence[Any]) -> bool:
    return any(request.details.startswith(group.id.hex()) for request in requests)
