"""The requests on sockets that are still owed some of their reply."""

import numpy as np

from tailcause.collect.bpf import layout
from tailcause.collect.bpf.maps import Map
from tailcause.instrument.ring import LONG_OPEN_NS
from tailcause.model.tables import Table

_MOST_SIGHTED = 16  # at each poll but the last
_CONNECTION = np.dtype("u8")


def read(open_requests: Map) -> Table:
    return open_requests.items(_CONNECTION, layout.EXCHANGE)[1].copy()


def given_up(requests: Table) -> Table:
    """A client that only finishes sending does so at once."""
    return requests.compress(requests["closed_ns"] - requests["start_ns"] >= LONG_OPEN_NS)


def stalled(requests: Table, now_ns: int, is_last: bool) -> Table:
    """The oldest of those that have been silent for most of their time. A feed never ends."""
    start_ns = requests["start_ns"]
    silent_ns = now_ns - np.maximum(requests["end_ns"], start_ns)
    found = requests.compress((silent_ns >= LONG_OPEN_NS) & (2 * silent_ns > now_ns - start_ns))
    return np.sort(found, order="start_ns")[: None if is_last else _MOST_SIGHTED]
