"""Ordinary PyTorch loops for a GPU, real or simulated. They run where tailcause is not installed.

Each does what the lab's knobs say, and logs when the device reached each phase of each step.
"""

from enum import IntEnum


class Phase(IntEnum):
    """A mark in the log says which of these begins."""

    END = 0  # of a step; what follows is OTHER
    DATA = 1
    COPY = 2  # from having a batch until the forward pass
    FORWARD = 3
    BACKWARD = 4
    OPTIMIZER = 5
    OTHER = 6
