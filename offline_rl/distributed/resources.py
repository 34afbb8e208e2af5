"""Checks that the learners fit the cluster, before anything can wait for ever."""

import dataclasses
import time
from collections.abc import Mapping

import ray

from offline_rl.core.errors import UserError
from offline_rl.distributed.scaling import Scaling
from offline_rl.execution import ray_runtime

Resources = Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class ResourceRequest:
    learners: int
    each: dict[str, float]
    scaling: Scaling
    # Left over for each learner's reading and decoding.
    data_cpus: float

    @staticmethod
    def of(learners: int, scaling: Scaling, use_gpus: bool | None) -> "ResourceRequest":
        ray_runtime.init_ray()
        total = ray.cluster_resources()
        gpus, cpus = scaling.gpus_per_learner, total.get("CPU", 0)
        if gpus is None:
            gpus = int(bool(total.get("GPU")) if use_gpus is None else use_gpus)
        own = scaling.cpus_per_learner or min(1, int(100 * cpus / (2 * learners)) / 100) or 1
        each = {"CPU": own, **({"GPU": gpus} if gpus else {})}
        spare = int(100 * (cpus - own * learners) / learners) / 100
        request = ResourceRequest(learners, each, scaling, max(0.0, spare))
        if not scaling.wait_for_resources and not request._fits(_nodes()):
            raise UserError(request._shortage("has", _nodes()))
        return request

    def wait(self, seconds: float) -> str | None:
        """Waits for the resources to be free, and says what is lacking if they are not."""
        deadline = time.monotonic() + seconds
        while not self.scaling.wait_for_resources and not self._fits(free := _free()):
            if time.monotonic() > deadline:
                return self._shortage("has free", free)
            time.sleep(0.2)
        return None

    def _fits(self, nodes: list[Resources]) -> bool:
        room = [
            min(int(node.get(n, 0) / amount + 1e-6) for n, amount in self.each.items())
            for node in nodes
        ]
        if self.scaling.placement == "STRICT_SPREAD":
            room = [min(1, count) for count in room]
        return (
            max(room, default=0) if self.scaling.placement == "STRICT_PACK" else sum(room)
        ) >= self.learners

    def _shortage(self, verb: str, nodes: list[Resources]) -> str:
        need = " and ".join(
            f"{self.learners} x {a:g} = {self.learners * a:g} {n}s" for n, a in self.each.items()
        )
        have = " and ".join(f"{sum(node.get(n, 0) for node in nodes):g} {n}s" for n in self.each)
        return (
            f"{self.learners} learners need {need} (placement {self.scaling.placement}), but the "
            f"cluster {verb} {have} on {len(nodes)} nodes. Ask for less, or let an autoscaler add "
            "nodes with --wait-for-resources (Scaling(wait_for_resources=True))."
        )


def _nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _free() -> list[Resources]:
    return list(ray._private.state.available_resources_per_node().values())
