"""How `train` chooses an algorithm for `Auto`. `choosing.py` is the place to start."""
