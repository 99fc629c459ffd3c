"""What the rows from a server's metrics stand for."""

from typing import Literal

import numpy as np

from tailcause.model.columns import constant
from tailcause.model.tables import Ints, Table
from tailcause.model.telemetry import Telemetry

# Scraped series that time a part of each request. Any other times whole requests.
FIRST_TOKEN, BETWEEN_TOKENS = "first token", "between tokens"
NOT_STREAMED = "not streamed"  # the whole replies of a name that also has streams
# In `watch`, the job of the spans whose process is not known.
UNKNOWN_SERVER = "(unknown server)"


def are_intervals(spans: Table) -> bool:
    """Whether the rows are means between two scrapes, and not single spans."""
    return bool(len(spans) and np.all(spans["count"] > 0))


def whole_requests(seen: Telemetry) -> Ints:
    """How many each row of spans stands for. First tokens and later ones are none of their own."""
    spans = seen["spans"]
    if not spans["count"].any():
        return constant(1, len(spans), np.int64)
    names = np.unique(spans["name"][spans["count"] > 0]).tolist()
    parts = [n for n in names if seen.label("span", n) in (FIRST_TOKEN, BETWEEN_TOKENS)]
    counts = np.where(spans["count"] > 0, spans["count"] * ~np.isin(spans["name"], parts), 1)
    return counts.astype(np.int64)


def counted_in(name: str) -> Literal["request", "token"]:
    """What `count` counts in a scraped series."""
    return "token" if name == BETWEEN_TOKENS else "request"
