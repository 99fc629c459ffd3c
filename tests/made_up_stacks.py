"""Python stacks for a made-up story."""

import numpy as np
from made_up import JOB

from tailcause.model.rows import table
from tailcause.model.sites import STACK
from tailcause.model.tables import ACTIVITIES, MS, Activity

PERIOD_NS = 40 * MS


def add_stacks(story, since_ns, *frames, own=0, pid=JOB, text=None):
    """One stack, innermost first, is sampled from then until now."""
    end_ns = np.arange(since_ns + PERIOD_NS // 2, story.now_ns, PERIOD_NS)
    text = text or " < ".join([*frames, "main (train.py:9)"])
    number = story.sink.site_labels.number(STACK, text, f"{own} 0 MainThread")
    columns = {"start_ns": end_ns - PERIOD_NS, "end_ns": end_ns + MS // 10, "value": number}
    rows = table(ACTIVITIES, len(end_ns), kind=Activity.STACK, pid=pid, tid=pid, **columns)
    story.sink.add("activities", rows)
