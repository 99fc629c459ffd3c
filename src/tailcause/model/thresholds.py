"""The scale that all rules judge by, in the analysis and in the embedded mode.

A number that only one place needs stands beside its use. Standard library only.
"""

NOISE_SHARE = 0.05  # less is within the error of measuring it
CLOSE_SHARE = 0.1  # figures that are this close count as the same
MINOR_SHARE = 0.15  # less is not worth a reader's time
NOTABLE_SHARE = 0.25  # from here on it counts as a sign
LEADER_SHARE = 0.4  # for one process, stack or cause to stand for the whole
DOMINANT_SHARE = 0.7  # then nothing else comes near

RISE_TIMES = 1.5  # of the usual level: beyond its own swings, also through shared caches
LARGE_RISE_TIMES = 3
CHANCE_SIGMAS = 3
MAX_SLOW_CORE_TIMES = 2.3  # the most that a busy hyperthread was seen to cost

MIN_SPANS = 8  # fewer show no spread
MIN_SAMPLES = 3  # fewer may be chance
MIN_REPEATS = 5  # fewer are no run, no habit and no mean
MIN_EXCESS_NS = 40_000_000  # less is the ordinary jitter of a shared host
MIN_LOSS_MS = 200  # a person notices less only in sum
MIN_BLAME_NS = 50_000_000  # any process may hold a CPU or a disk for a moment
TINY = 1e-9  # keeps a divisor from being zero
