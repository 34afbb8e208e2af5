"""Connectors turn stored columns into a model's input, in training and in acting alike."""

from offline_rl.core.process import importing

# This is often where a program first imports torch.
with importing:
    from offline_rl.connectors.base import Augmentation, Connector, Decoder, Fitted, Target

    # A saved run looks its connectors up among the imported classes, the default chain's too.
    from offline_rl.connectors.builtin import tabular, tails  # noqa: F401
    from offline_rl.connectors.builtin.actions import ActionMask, RelativeActions
    from offline_rl.connectors.builtin.embedding import EmbedImage, EmbedText
    from offline_rl.connectors.builtin.history import PrevActionReward, StateColumns
    from offline_rl.connectors.builtin.observations import (
        DecodePNG,
        FourierFeatures,
        FrameStack,
        NormalizeObs,
        OneHot,
        Resize,
        ScaleActions,
        ScaleObs,
    )
    from offline_rl.connectors.builtin.returns import ReturnsToGo
    from offline_rl.connectors.builtin.rewards import ClipReward, ScaleRewards
    from offline_rl.connectors.builtin.shifts import RandomShift

__all__ = [
    "ActionMask",
    "Augmentation",
    "ClipReward",
    "Connector",
    "DecodePNG",
    "Decoder",
    "EmbedImage",
    "EmbedText",
    "Fitted",
    "FourierFeatures",
    "FrameStack",
    "NormalizeObs",
    "OneHot",
    "PrevActionReward",
    "RandomShift",
    "RelativeActions",
    "Resize",
    "ReturnsToGo",
    "ScaleActions",
    "ScaleObs",
    "ScaleRewards",
    "StateColumns",
    "Target",
]
