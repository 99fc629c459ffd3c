"""Where the pickles of release 0.1 look for these names."""

from tailcause.instrument.embedded.watcher import Call, Watcher, _to_stderr

__all__ = ["Call", "Watcher", "_to_stderr"]
