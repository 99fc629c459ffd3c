"""Where the pickles of release 0.1 look for this name."""

from tailcause.instrument.span import span

__all__ = ["span"]
