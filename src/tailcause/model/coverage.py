"""What can be observed, as data. Sentences about it are for people, and are never searched."""

from enum import Enum, auto


class Topic(str, Enum):
    """The blind spots that bear on a verdict. Recordings hold these values."""

    RECORDING = "recording"
    RUN_QUEUES = "run queues"
    NETWORK_TRAFFIC = "network traffic"
    NETWORK_QUEUES = "network queues"
    RECLAIM = "memory reclaim"
    SOCKETS = "requests on sockets"  # a target listens, and its connections are not timed
    MULTIPLEXED = "multiplexed connections"
    HOOKS = "framework hooks"
    COLLECTIVES = "NCCL collectives"
    SITES = "sites"


class Sensor(Enum):
    """Something that was, or was not, observed for one job at one time."""

    PROBES = auto()  # with them come wakers, the CPU's holders and steal
    RUN_QUEUES = auto()
    QUOTA = auto()
    DISK_WAITS = auto()
    NETWORK = auto()
    RECLAIM = auto()
    GPU_WAITS = auto()
    GPU_CLOCK = auto()
    GPU_USE = auto()
    GPU_USERS = auto()  # each process's share of that use
    PCIE = auto()
