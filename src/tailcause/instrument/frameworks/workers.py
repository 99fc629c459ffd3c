"""Points out `multiprocessing`'s daemons, the workers of a loader or a pool, for their stacks."""

from __future__ import annotations

from functools import wraps

from ..ring import IS_WORKER, holder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOKS = {"multiprocessing.process": ("multiprocessing", "hook")}


def hook(module: Any) -> None:
    begin = module.BaseProcess._bootstrap

    @wraps(begin)
    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        if holder.ring and getattr(process, "daemon", False):
            holder.ring.header[IS_WORKER] = 1
        return begin(process, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap
