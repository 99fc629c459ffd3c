"""Python loads this in every process under `tailcause run`, to time collections and imports.

The job may use any interpreter and need not have tailcause installed. Its own sitecustomize
still runs, and its `sys.path` ends up as it would have been.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str) -> object:
    from importlib.machinery import SourceFileLoader

    module = type(sys)("_tailcause_" + name)
    path = os.path.join(os.path.dirname(_HERE), name + ".py")
    SourceFileLoader(module.__name__, path).exec_module(module)
    return module


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:  # noqa: SIM105
    _load("hooks").install(_load("ring").holder, in_forks_too=True)  # type: ignore[attr-defined]
except Exception:
    pass

_self = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _self)
