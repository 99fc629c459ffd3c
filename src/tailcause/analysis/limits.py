"""Bounds on the work, so that a long recording costs little more than a short one."""

from tailcause.model.tables import SECOND

READ_BLOCK_NS = 120 * SECOND  # of the ledger in memory at once
MAX_SAMPLED_SPANS = 4000  # more are stood for by a sample
MAX_SAMPLED_NS = 3000 * SECOND  # of those spans' time
MAX_MAIN_THREADS = 8  # that are looked at one by one
MAX_THREADS = 128  # whose time is added up
