"""Bounds on the work, so that a long recording costs little more than a short one."""

from tailcause.model.tables import SECOND

READ_BLOCK_NS = 120 * SECOND  # of the ledger in memory at once
MAX_SAMPLED_SPANS = 4000  # more spans, steps or calls are stood for by a sample
MAX_SAMPLED_NS = 3000 * SECOND  # of those spans' time
BLOCK_SPANS = 100_000  # whose overlaps are counted at once
MAX_MODELLED_IN_FLIGHT = 1024  # with more, the queue is all that counts
MAX_USUAL_SPANS = 600  # that stand for the normal ones
MAX_MAIN_THREADS = 8  # that are looked at one by one
MAX_THREADS = 128  # whose time is added up
MAX_HOPS = 4  # of a wait, from thread to thread
MAX_PROFILED_NAMES, MAX_PROFILED_RANKS = 8, 8
MAX_STEPS_A_LINE = 10**9
MAX_REPEATED_STEPS = 2_000_000  # for percentiles, where a line stands for many
MAX_MATCHING_ROUNDS = 16  # for a log's row to find its request
MAX_PATTERN_CALLS, MAX_SHORT_PERIOD_CALLS = 65_536, 256  # searched for a period; tried one by one
MAX_CELLS, MAX_SAMPLED_CELLS, BLOCK_CELLS = 200_000_000, 1_000_000, 250_000  # ranks times steps
MAX_TIMED_RANKS = 500  # these give the median step of many more
MAX_ENDINGS = 200  # of one job
BOOTSTRAP_DRAWS = 1000
MAX_BUDGET_STEPS = 2_000_000  # a budget takes about 100 bytes for each
