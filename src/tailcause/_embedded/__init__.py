"""Where the pickles of release 0.1 look for these names."""

from tailcause.instrument.embedded import ExplainMiddleware, explain

__all__ = ["ExplainMiddleware", "explain"]
