"""One rank's steps, packed without loss: all ranks' wait in one process until the last has come."""

import zlib
from typing import Any

import numpy as np

from tailcause.model import thresholds as T
from tailcause.model.tables import Floats, Ints, Table

_MARKED_WAIT_QUANTILE = 0.99  # a rarer long mark may be a launch that lost its CPU


class StepTimes:
    """A step runs from one edge to the next, so that the gaps between spans count."""

    def __init__(
        self,
        edges_ns: Ints,
        own_ns: Floats,
        own_by_marks_ns: Floats | None,
        on_gpu_ns: Floats | None = None,
    ) -> None:
        self.edges, self.last_ns = len(edges_ns), int(edges_ns[-1])
        self.has_marks = own_by_marks_ns is not None
        self.has_long_marks = own_by_marks_ns is not None and _are_long(edges_ns, own_by_marks_ns)
        owns_ns = (one.astype(np.float32) for one in (own_ns, own_by_marks_ns) if one is not None)
        self._packed = list(map(_packed, (np.diff(edges_ns), *owns_ns)))
        self._on_gpu = None if on_gpu_ns is None else _packed(on_gpu_ns.astype(np.float32))

    @property
    def has_gpu_times(self) -> bool:
        return self._on_gpu is not None

    def on_gpu_ns(self) -> Floats:
        """Each step less the time that its GPU spent in nothing but collectives."""
        assert self._on_gpu is not None
        return _unpacked(self._on_gpu, np.float32)

    def edges_ns(self) -> Ints:
        since_first_ns = np.r_[0, np.cumsum(_unpacked(self._packed[0], np.int64))]
        return np.asarray(since_first_ns + (self.last_ns - since_first_ns[-1]))

    def take_own_ns(self, *, by_marks: bool) -> Floats:
        """Each step less its waits for other ranks. This frees all that was packed."""
        packed, self._packed = self._packed[1 + by_marks], []
        return _unpacked(packed, np.float32)


def _are_long(edges_ns: Ints, own_by_marks_ns: Floats) -> bool:
    """Whether the marked collectives ever took enough of a step to show that a rank was late."""
    shares = 1 - own_by_marks_ns / np.maximum(np.diff(edges_ns), 1)
    return bool(np.quantile(shares, _MARKED_WAIT_QUANTILE, method="lower") > T.NOISE_SHARE)


def _packed(values: Table) -> bytes:
    """The values' first bytes, then their second, and so on: only the lowest are noise."""
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return packer.compress(values[:, None].view(np.uint8).T.tobytes()) + packer.flush()


def _unpacked(packed: bytes, kind: Any) -> Table:
    planes = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(np.dtype(kind).itemsize, -1)
    return np.frombuffer(planes.T.tobytes(), kind)
