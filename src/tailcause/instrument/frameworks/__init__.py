"""Hooks a framework once the job has imported it."""

from __future__ import annotations

import os
import sys

from ..interrupts import raise_if_interrupt
from . import serving, training, workers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SKIP_VARIABLE = "TAILCAUSE_SKIP_HOOKS"


def is_skipped(framework: str) -> bool:
    names = os.environ.get(SKIP_VARIABLE, "").lower().replace(",", " ").split()
    return framework in names or "all" in names


def install() -> None:
    """Each entry of a HOOKS table is `module: (framework, "our_module.function")`."""
    hooks = {
        module: (framework, f"{package.__name__}.{function}")
        for package in (training, serving, workers)
        for module, (framework, function) in package.HOOKS.items()
        if not is_skipped(framework)
    }
    hook_after_import(hooks)
    for module in hooks.keys() & sys.modules.keys():  # a .pth file runs before we do
        connect(*hooks[module], sys.modules[module])


def hook_after_import(hooks: dict[str, tuple[str, str]]) -> None:
    sys.meta_path.insert(0, _AfterImport(hooks))


def connect(framework: str, function: str, module: ModuleType) -> None:
    """Calls the hook's function with the framework's module, and lets no error of ours out."""
    try:
        from . import marks
    except Exception as error:  # the job may have given up the right to read our files
        raise_if_interrupt(error)
        return
    try:
        home, _, name = function.rpartition(".")
        getattr(__import__(home, fromlist=[name]), name)(module)
    except Exception as error:
        raise_if_interrupt(error)
        marks.step_aside(framework, module.__name__, error)


class _AfterImport:
    """Finds what the other finders would, and leaves the module's spec and loader as they were."""

    def __init__(self, hooks: dict[str, tuple[str, str]]) -> None:
        self._hooks = hooks
        self._searching: set[str] = set()  # another finder may ask all the others, as this does

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._hooks or name in self._searching:
            return None
        try:
            self._searching.add(name)
            for finder in sys.meta_path:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    self._follow(name, spec.loader)
                    return spec
            return None
        finally:
            self._searching.discard(name)

    def _follow(self, name: str, loader: Any) -> None:
        if not hasattr(loader, "exec_module") or isinstance(loader, type):
            return
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != name:  # some loaders serve many modules
                execute(module)
                return
            if vars(loader).get("exec_module") is exec_module:
                del loader.exec_module
            execute(module)
            connect(*self._hooks[name], module)

        if "exec_module" not in getattr(loader, "__dict__", ("exec_module",)):
            loader.exec_module = exec_module

    def invalidate_caches(self) -> None:
        pass
