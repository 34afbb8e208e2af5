"""Checks that the learners fit the cluster, before anything can wait for ever."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence

import ray

from offline_rl.core.errors import UserError
from offline_rl.distributed.scaling import Scaling
from offline_rl.execution import ray_runtime

Resources = Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class ResourceRequest:
    """What a run's learners ask of the Ray cluster."""

    learners: int
    # One learner's resources, under Ray's names.
    each: dict[str, float]
    scaling: Scaling

    @staticmethod
    def of(learners: int, scaling: Scaling, use_gpus: bool | None) -> "ResourceRequest":
        """Fills in the defaults from the cluster. Raises if it is too small and may not grow."""
        ray_runtime.init_ray()
        cluster = ray.cluster_resources()
        cluster_cpus = cluster.get("CPU", 0)
        cpus = scaling.cpus_per_learner or _default_cpus(cluster_cpus, learners)
        gpus = scaling.gpus_per_learner
        if gpus is None:
            if use_gpus is None:
                use_gpus = bool(cluster.get("GPU"))
            gpus = 1 if use_gpus else 0
        each = {"CPU": cpus}
        if gpus:
            each["GPU"] = gpus
        request = ResourceRequest(learners, each, scaling)
        if not scaling.wait_for_resources and not request._fits(_total_by_node()):
            raise UserError(request._shortage("has", _total_by_node()))
        return request

    def smallest(self, *names: str) -> float:
        """The least of these resources, together, that a node has on which a learner fits."""
        nodes = [node for node in _total_by_node() if self._capacity(node)]
        return min((sum(node.get(name, 0) for name in names) for node in nodes), default=math.inf)

    def wait(self, seconds: float) -> str | None:
        """Waits for the resources to be free, and says what is lacking if they are not."""
        if self.scaling.wait_for_resources:
            return None
        deadline = time.monotonic() + seconds
        while True:
            free = [ray.available_resources()]
            if self._capacity(free[0]) >= self.learners and self._fits(_total_by_node()):
                return None
            if time.monotonic() > deadline:
                return self._shortage("has free", free)
            time.sleep(0.2)

    def _fits(self, nodes: Sequence[Resources]) -> bool:
        capacities = [self._capacity(node) for node in nodes]
        if self.scaling.placement == "STRICT_PACK":
            return max(capacities, default=0) >= self.learners
        if self.scaling.placement == "STRICT_SPREAD":
            capacities = [min(1, capacity) for capacity in capacities]
        return sum(capacities) >= self.learners

    def _capacity(self, node: Resources) -> int:
        """How many learners fit on one node."""
        return min(int(node.get(name, 0) / amount + 1e-6) for name, amount in self.each.items())

    def _shortage(self, verb: str, nodes: Sequence[Resources]) -> str:
        """The message for a cluster that is too small. `verb` is `has` or `has free`."""
        needed = []
        available = []
        for name, amount in self.each.items():
            needed.append(f"{self.learners} x {amount:g} = {self.learners * amount:g} {name}s")
            total = sum(node.get(name, 0) for node in nodes)
            available.append(f"{total:g} {name}s")
        need = " and ".join(needed)
        have = " and ".join(available)
        return (
            f"{self.learners} learners need {need} (placement {self.scaling.placement}), but the "
            f"cluster {verb} {have} on {len(_total_by_node())} nodes. Ask for less, or let an "
            "autoscaler add nodes with --wait-for-resources (Scaling(wait_for_resources=True))."
        )


def _default_cpus(cluster_cpus: float, learners: int) -> float:
    """One CPU for each learner, or less if that would leave under half for reading."""
    share = _share(cluster_cpus, 2 * learners)
    if share == 0:
        return 1
    return min(1, share)


def _share(cpus: float, ways: int) -> float:
    """`cpus / ways`, cut to two decimals."""
    return int(100 * cpus / ways) / 100


def _total_by_node() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
