"""Makes an update faster than plain PyTorch would, with the same result up to rounding.

`update.speed_up` is the only entry point, and `train(fast=False)` leaves it out. Models and losses
do not know of this package.
"""
