"""Samples the stacks of `multiprocessing`'s daemons: the workers of a loader or a pool."""

from __future__ import annotations

from functools import wraps
from time import monotonic_ns

from .. import sampler
from ..interrupts import raise_if_interrupt
from ..ring import holder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOKS = {"multiprocessing.process": ("multiprocessing", "hook")}


def hook(module: Any) -> None:
    begin = module.BaseProcess._bootstrap

    @wraps(begin)
    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            # Any other child may fork or unshare, which a second thread would disturb.
            ring = holder.ring if process.daemon else None
            if ring and not ring.has_sampler and ring.is_recorded(monotonic_ns()):
                sampler.start(ring, is_worker=True)
        except Exception as error:
            raise_if_interrupt(error)
        return begin(process, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap
