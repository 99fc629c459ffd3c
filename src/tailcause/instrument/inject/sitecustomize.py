"""Python loads this in every process under `tailcause run`, to put the hooks in.

The job may use any interpreter and need not have tailcause installed. Its own sitecustomize
still runs, and its `sys.path` ends up as it would have been. Even Python 2 must be able to
run this file, so it has no annotations.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install():
    # type: () -> None
    # Under a name of its own, as the job may have another release of tailcause.
    root = sys.modules["_tailcause_run"] = type(sys)("_tailcause_run")
    root.__path__ = [os.path.dirname(os.path.dirname(_HERE))]
    package = __import__("_tailcause_run.instrument", fromlist=["frameworks", "hooks", "ring"])
    package.hooks.install(package.ring.holder, in_forks_too=True)
    package.frameworks.install()


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
sys.path_importer_cache.pop(_HERE, None)
if sys.version_info >= (3, 8):  # noqa: UP036
    try:  # noqa: SIM105
        _install()
    except Exception:
        pass

# Python 2 would empty a module that nothing holds. If the job has none, `site` expects the error.
_self = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
