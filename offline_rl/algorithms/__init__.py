"""One file an algorithm: its settings, its networks and its loss."""

# A saved run finds its algorithm among the classes that exist, so ours always do.
from offline_rl.algorithms import bc, cql, iql, marwil

__all__ = ["bc", "cql", "iql", "marwil"]
