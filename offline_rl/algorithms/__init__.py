"""The algorithms. Each module holds one: its settings, its networks and its loss."""

# A saved run looks its algorithm up among the imported classes, so import every built-in one.
from offline_rl.algorithms import auto, bc, cql, flow, flowq, iql, marwil, rebrac, td3bc

__all__ = ["auto", "bc", "cql", "flow", "flowq", "iql", "marwil", "rebrac", "td3bc"]
