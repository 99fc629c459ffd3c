"""Every number that steers a verdict, with its unit and its reason.

A name ends in its unit: `_NS`, `_BYTES`, `_PER_S`, `_SHARE` (of one), `_TIMES` (a ratio),
`_SIGMAS`, `_QUANTILE`, or what it counts. "Lab" marks one that was fitted to the lab's recordings,
and "cost" one that only bounds the work.
"""

from tailcause.model.tables import MS, SECOND

MOST_SHARE = 0.5  # a majority
KEY_PRIME = 1_000_000_007  # spreads a length over the bits of a time
BLOCK_SPANS = 50_000  # cost: as Python numbers at once
TINY = 1e-9  # keeps a divisor from being zero

# Detection
MIN_SPANS = 8  # fewer show no spread
MIN_EXCESS_NS = 40 * MS  # less is the ordinary jitter of a shared host
TOLERATED_SHARE = (0.25, 0.05)  # lab: short spans feel every cache miss, and long ones average out
TOLERATED_AT_LOG_MS = (1.5, 4)  # those two hold at 30 ms and at 10 s
TOLERATED_SIGMAS = 0.75  # lab: noisy spans get more
ALARM_SIGMAS = 7  # lab: a cumulative sum of calm spans stays below this for hours
ALARM_TIMES = 2  # of the calm tail and of the tolerance, so that neither alone raises an alarm
MAX_STEP_TIMES = 1.2  # of the alarm: a huge stall must not keep the sum up for long after it
OUTLIER_QUANTILE = 0.98  # calm spans hold a few stalls too
CALM_QUANTILE = 0.25  # the baseline holds while this much of a run is normal
CALM_SIGMAS = 3.5  # of a block's mean: beyond what chance does in thousands of blocks
MIN_BLOCKS, MAX_BLOCK_SPANS = 12, 32  # enough blocks for a quantile, each short enough to be calm
MIN_SPREAD_SPANS = 4  # a smaller block shows no spread of its own
NEIGHBOUR_NOISE_QUANTILE, NEIGHBOUR_NOISE_TIMES = 0.3, 1.5  # then its neighbours' stands in
SURGE_LEVEL_TIMES = 1.5  # a level by count that is this far above the level by time is a surge's
MAX_BLOCK_LENGTH_TIMES = 5  # of the median block: a longer one is mostly idle time
MAX_SIZE_CLASSES, SIZE_CLASS_SPANS = 32, 12  # enough in each class for a mean
MIN_CLASS_SPANS = 3  # fewer calm ones give no mean
ROUGH_USUAL_QUANTILE = 0.35  # below the median, as slow spans are not yet left out
MIN_SLOW_SHARE = 0.05  # of what an incident's usual slow span lost; less is there by chance
CALM_LINES = 3  # as many calm lines of a training log end an incident
SHORT_LOG_LOSS_SHARE = 0.5  # of a log's usual time: worth attention, however short the log
MIN_FAILURES = 5  # fewer are no run
MAX_FAILURE_GAP_SPANS = 10  # failures that are farther apart are not one run
USUAL_FAILURE_SHARES = (0.01, 0.25)  # some always fail, and more than this is never usual
FAILURE_ODDS = 100  # against a false run in a whole log
MERGE_GAP_NS = SECOND  # people see stretches this close as one event
MIN_DENSITY_SHARE = 0.05  # of lost time across a gap, for small blips to add up
AFTERMATH_NS = 1200 * MS  # NVML averages over a second, so it shows an incident this much later
ENOUGH_CLEAR_SPANS, ENOUGH_CLEAR_SHARE = 100, 1 / 3  # either suffices for a reference
STUCK_QUANTILE, STUCK_TIMES = 0.9, 3  # an open span this far past the usual will not be normal
STUCK_MARGIN_NS = 200 * MS  # open spans are sighted from this age on
STALE_SIGHTING_NS = SECOND  # a span that is still open is sighted more often than this
MIN_BACKLOG_SPANS, MIN_BACKLOG_SHARE = 6, 0.1  # of the requests: fewer are a burst
BACKLOG_PARTS = 3  # the first and the last are compared
BACKLOG_GROWTH_TIMES, BACKLOG_GROWTH_NS = 1.3, 100 * MS  # beyond a steady queue's wander
SLOW_CORE_SPELL_NS = 5 * SECOND  # lab: shorter spells come all day on a shared VM
SLOW_CORE_REMARK_SHARE = 0.03  # less is within the yardstick's own noise
MIN_SLOWDOWN_SHARE = 0.03  # two runs of one job differ by this much

# The detail that a long recording keeps
KEPT_EVERY_NS, KEPT_FOR_NS = 17 * SECOND, SECOND  # a prime cannot fall in step with a timer
KEPT_SPANS = 2  # at least, so that they can be told from a single slow one
KEPT_AROUND_NS = 3 * SECOND  # an incident's aftermath, and then normal spans to compare with
KEPT_AROUND_TIMES = 6  # of a small incident's loss
MIN_CALM_NS = 100 * MS  # less saves nothing
STAND_IN_TIMES = 1.25  # spans that differ by more were not slow for the same reasons

# Sources that saw the same request
TWIN_END_NS = 2 * MS  # from the last byte to the end that a hook, a trace or a client gives
TWIN_CLOCK_NS = 2 * SECOND  # a log may cut its times to seconds, or be of another host
TWIN_LENGTH_NS = 25 * MS  # the kernel dates an arrival for a hook in ticks of up to 10 ms
TWIN_NEIGHBOURS, TWIN_ROUNDS = 2, 16  # a log's row tries so many on each side, so many times

# A server that answers no request
STANDSTILL_NS, STANDSTILL_TIMES = 100 * MS, 10  # with no reply; of the time that one usually takes

# Larger inputs
QUARTILES = (0.25, 0.75)  # their ratio is the sizes' spread
NEAR_FENCE_POWER = 1.5  # Tukey's, on a log scale: a size beyond it may be why others waited
FAR_FENCE_POWER = 3  # and one beyond his far fence is an incident by itself
OVERSIZE_TIMES, MIN_SIZE_BLOCKS = 1.5, 3  # of a block's largest, so a size that recurs is usual
MAX_SIZE = 1e15  # more is no amount of work
MIN_SPREAD_SHARE = 0.05  # between the quartiles: sizes that differ less, as by an id, show no cost
BYTE_NS = 1000  # a megabyte a second, where sizes never varied and so show no cost of their own
SLOPE_SIGMAS = 3  # of the fitted time for each unit of size
SUPERLINEAR_POWER = 0.5  # of the sizes' ratio: attention, and outgrown caches, make a unit dearer

# Incidents that change their cause
MAX_TURNS = 3  # cost: levels of splitting
MIN_PHASE_SPANS, MIN_PHASE_NS = 5, 400 * MS  # longer than a burst of one of two mixed causes
MIN_TURN_SHARE = 0.3  # lab: of the smaller side, as two causes at once also trade the lead
BACKLOG_OVERLAP_TIMES = 3  # of a normal span: more overlap means that the earlier left a queue

# Timelines
MAX_HOPS = 4  # cost: waits followed from thread to thread
WHOLE_SHARE = 0.9999  # the rest is rounding
SLICE_NS = 20 * MS  # the longest stretch whose states are mixed, which is a sample of /proc
GPU_RETURN_NS = MS // 4  # a wait that ends this soon after getting the CPU was already over
GIL_TIMEOUT_NS, GIL_INTERVAL_NS = 4900 * MS // 1000, 6 * MS  # CPython's 5 ms, and its slack
RETRY_NS = 70_000  # lab: a thread that runs longer after a timeout did more than try again
READ_MARGIN_NS = 3 * SECOND  # counters are read up to 1.5 s apart
MAX_SAMPLE_AGE_NS = 3 * SECOND  # a longer gap between samples is a hole, not a level
PACE_RUN_NS = 60 * SECOND  # cost: of ledger in memory at once
PACE_LEVEL_TIMES = (1.1, 1.2, 1.3, 1.45, 1.6, 1.8, 2.1)  # bands of about 10% over the fast core
PACE_BAND_SPANS = 5  # fewer give no quantile
FAST_PACE_QUANTILE = 0.05  # the fast core's yardstick, clear of a lucky reading
FAST_WORK_QUANTILE, SLOW_WORK_QUANTILE = 0.4, 0.85  # lab: err towards the core, not the job
MAX_STRETCH_TIMES = 2.3  # the most that a busy hyperthread was seen to cost
MAX_SENSITIVITY_TIMES = 2.5  # lab: of the yardstick's own slowdown
USUAL_SENSITIVITY_POWER = 0.7  # lab: how most code follows the yardstick, before any fit

# Which thread ran a span
MAX_FITTED_SPANS, CHANCE_SAMPLES = 2000, 1999  # cost; a prime cannot fall in step with the job
END_SLACK_NS = MS // 10  # from a span's end to its thread's next sleep
LINE_DELAY_NS = 2 * MS  # a printed line reaches us this long after its step
ROUNDING_SLACK_NS = MS // 100  # times this near whole milliseconds were rounded
MISS_SHARE = 0.02  # the chance of a miss, from rounding or a slice that mixes states
MIN_FIT_SHARE = 0.7  # lab: of the spans, for a thread or a pool to fit
ON_CPU_SHARE = 0.3  # lab: of a slice, for a pool's thread to have run in it
WORST_FIT_LOG, CLEAR_LEAD_LOG = -0.4, 0.03  # lab: mean log odds against chance
PERIOD_SAMPLE_CALLS, TEMPLATE_CALLS, TEMPLATE_STEPS = 65_536, 16_384, 200  # cost
SHORT_PERIOD_CALLS, SHORT_SAMPLE_CALLS, LONG_CANDIDATES = 256, 4000, 24  # cost: shifts to try
CONTEXT_CALLS, KIND_DIMENSIONS = 32, 4  # cost: calls that mark a step's end; of a kind's embedding
MIN_PERIODS = 4  # fewer repeats are no pattern
CALL_NOISE_NS = MS / 3  # differences among CUDA calls below this are noise
LONE_COLLECTIVE_SHARE, TIGHT_GAP_SHARE = 0.9, 0.1  # a benchmark does little else between them
IDLE_GAP_TIMES, IDLE_GAP_NS = 2, 2 * MS  # a gap between calls within these of the usual is no pause
NEW_WORK_TIMES = 1.5  # of the usual batch or wait: a prompt, against one token for each request
LAST_BATCHES = 3  # a copy may be counted with the step before its own, or the one after
FLOOR_STEPS, FLOOR_QUANTILE = 17, 0.25  # most of so many steps only decode
MIN_SPIN_SAMPLES = 20  # a quarter of a yielding loop's ticks are in the call, so none is then rare
MAX_MISFIT, MISFIT_SLACK = 1.2, 0.1  # simulated jobs; of 4 for calls with nothing in common
NEAR_BEST_TIMES, BELOW_MEDIAN_TIMES = 1.25, 3  # simulated jobs: so that 25 steps are not one
GAP_TIE_SHARE = 0.01  # the gap only breaks ties between equal waits
SKIP_TIMES, SKIP_SLACK = 0.6, 0.05  # simulated jobs: an extra call must fit clearly better

# Comparison
MAX_SLOW_SPANS, MAX_TOTAL_NS = 4000, 3000 * SECOND  # cost: beyond these, spans are sampled
RARE_SPAN_SHARE = 0.002  # of their time: such spans are followed besides, and are at most 500
MIN_REFERENCE_SPANS, MAX_REFERENCE_SPANS = 30, 600  # enough for a mean; cost
REFERENCE_BEFORE_SHARE = 2 / 3  # live, there is nothing after
UNMATCHED_WEIGHT_SPANS = 1e-6  # other sizes count only where none matches
NEARBY_SPANS, MAX_THREADS = 5000, 8  # cost
STAND_IN_SHARE = 0.1  # without wakers: of the loss asleep, before other threads are looked at
MAIN_CPU_SHARE = 0.1  # of the waiting, for a CPU to be named
LEADER_SHARE = 0.4  # of an amount, for one process or stack to stand for it

# Sites
SAMPLE_NS = 10 * MS  # what one of the probes' samples stands for
STACK_PERIOD_NS = 40 * MS  # and a Python stack
LONG_WAIT_NS = MS  # from this length on, the ledger keeps a wait singly
SITE_SIGMAS = 2.5  # of a count of samples: about one chance in a hundred
ROUNDING_SHARE = 1e-6  # what is left where sums of rates should cancel
MAX_PROFILED_THREADS = 32  # cost
SPIN_SEEN_SHARE = 0.25  # of a spin's ticks, that fall on its yield or pause and not on its test
LATE_RISE_SHARE = 0.25  # of the spans' time, that another thread was busier than it usually is
MORE_SLEEPS = 1.5  # in a span: one more is a pause, and not a loop
MIN_FAILURE_SAMPLES = 3  # one failed call before a sleep may be chance
STACK_SEEN_SHARE = 0.3  # of the growth: Python that keeps the GIL for under 5 ms is not sampled
STACK_FRAMES = 4  # the innermost, which say what kind of work it is
IDLE_BUSY_SHARE, PARKED_NS = 0.05, SECOND  # of a CPU before a freeze; platforms park for longer

# Attention
MIN_LOSS_MS = 200  # the default: a person notices less only in sum
CULPRIT_LOSS_SHARE, MEASURED_LOSS_SHARE = 0.25, 0.4  # lab: of that, where chance is no cause
QUEUE_LOSS_TIMES = 2  # lab: random arrivals alone make queues that lose less

# Profiles
PROFILE_QUANTILES = (0.5, 0.9, 0.99)  # the median, p90 and p99
TAIL_SHARE, MIN_TAIL_SPANS = 0.01, 5  # the slowest spans, and enough of them for a mean
MIDDLE_SHARE = 1 / 3  # of the spans, nearest to the median, that stand for a median one
MIN_TYPICAL_SHARE = 0.005  # of a median span: less is not listed
STRETCH_SPANS, MAX_BLOCK_NS = 1000, 120 * SECOND  # cost: of the ledger that a profile reads
TAIL_REFERENCE_SPANS = 300  # cost
MAX_PROFILED_NAMES, MAX_PROFILED_RANKS, MAX_SINGLES = 8, 4, 20  # cost
MAX_STEPS_A_LINE = 10_000  # cost
HISTOGRAM_BINS, HISTOGRAM_BELOW_TIMES = 60, 10  # a chart's; quicker spans share the first bin
SHARED_THREAD_SHARE = 0.25  # of the spans' time: with more, requests wait for each other unseen
REPLAY_SHARE = 0.1  # a replayed queue must give the measured median this closely

# Two runs
BLOCKS, DRAWS, MAX_RANK_BINS = 10, 1000, 4000  # few blocks, so that each outlasts a burst; cost
INTERVAL_QUANTILES, FEW_BLOCKS_TIMES = (0.025, 0.975), 1.22  # Student's t, and a bootstrap's bias
MIN_MEDIAN_SPANS, MIN_P99_SPANS = 20, 300  # two in each block; three beyond the p99
TAIL_CHANGE_SHARE = 0.2  # the p99 of one job differs by this much from run to run
SAME_SHARE = 0.1  # a median that is known more closely, and did not move, is the same
SAME_TAIL_SHARE = 1  # unless the p99 may have doubled

# Allocation and confidence
MIN_PART_SHARE = 0.05  # a smaller part is within the ledger's noise
MIN_PART_NS = MS / 10  # findings are in tenths of a millisecond
MIN_BLAME_NS, MIN_BLAME_SHARE = 50 * MS, 0.15  # any process may hold a CPU for a moment
MIN_EVIDENCE_SHARE = 0.15  # of a part, for a claim's facts to be worth reading
DOMINANT_SHARE = 0.7  # of the loss: then no other cause comes near

# CPU
COUNTER_LAG_NS = 250 * MS  # cgroup files and /proc/stat are read this often, or less
SURVEY_LAG_NS = 200 * MS  # without eBPF, other processes are read this often
STEAL_LAG_NS = 20 * MS  # steal is counted once the CPU is back
COUNTED_QUOTA_SHARE = 0.8  # of the run-queue time: cpu.stat misses a period at each edge
AGREEING_SHARE = 0.25  # of the ledger's figure, for a coarse counter to agree with it
SEEN_USE_SHARE, SEEN_USE_NS = 0.2, 100 * MS  # of the wait, or ten ticks: less use is no holder
STOLEN_WAIT_SHARE = 0.6  # of a wait: steal on a sleeping job's CPU need not delay it
CACHE_STRETCH_SHARE = 0.5  # lab: neighbours stretch the same code this much through the caches
CORE_STRETCH_SHARE = 1.0  # lab: and this much through the core, where its speed is not measured
OVERLAP_TIMES = 1.1  # spans that take this much longer than they cover were served together
DELEGATE_SHARE = 0.1  # of a normal span spent waiting for a thread: it works for the span
LOADER_WAKE_SHARE = 0.05  # of the steps: a loader is handed work at least this often

# Queues
SURGE_TIMES, SURGE_SIGMAS = 1.5, 3  # of the usual arrivals, and beyond Poisson's own spread
ARRIVAL_SLACK_NS = 10 * MS  # requests this close to a slow stretch are part of its burst
MAX_SERVING_THREADS = 128  # cost
SLOWER_SERVICE_SHARE = 0.2  # lab: a queue then follows from the slowdown
OWN_CPU_WEIGHT, OUTSIDE_WEIGHT = 0.3, 2  # lab: bursts make the job's threads compete in any case

STOPPED_QUEUE_SHARE = 0.25  # of a queue's time that fell in a stop; the rest is its draining

# Network
STANDING_QUEUE_BYTES = 3000  # two packets
BURST_BYTES = 65_536  # one send of the job's own can queue this much
BUSY_LINK_BYTES_PER_S = 1e6  # under 1% of the slowest link in a data centre
BUSY_PACKETS_PER_S = 1000  # fewer take under 1% of a CPU
MORE_TIMES, FAR_MORE_TIMES = 1.5, 3  # lab: of the usual level, beyond its own swings
CROWDED_LINK_SHARE = 0.15  # lab: the rise of others' part in the traffic
QUEUE_EXPLAINS_SHARE = 0.25  # of the wait, even if each of the job's packets had queued in turn
FULL_LINK_SHARE = 0.6  # of its speed: bursts then fill the switch's queue
RETRANSMIT_COST_NS = 400 * MS  # at most: a timeout and its first doubling
MIN_RESENT_SEGMENTS = 0.9  # one, less what the normal spans sent again
DISPATCH_NS = MS  # from a request's packet to the start of its span
HELD_UP_SHARE = 0.35  # lab: of its lateness, for a peer to be a victim too
RDMA_TIMES = 5  # a busy fabric always shows some
RDMA_WAITS_PER_S, RDMA_NOTICES_PER_S, RDMA_RETRIES_PER_S = 1e5, 100, 1  # the least; not fitted
RDMA_LAG_NS = 500 * MS  # half of the time between two reads

# Disk and memory
REQUEST_BYTES = 32_768  # a request costs a disk about as much as this many bytes
BUSY_DISK_BYTES_PER_S = 4e6  # under 4% of a spinning disk
FLOOD_BYTES_PER_S = 1e8  # enough requests to keep the kernel busy
DISK_LEAD_NS, DISK_LAG_NS = 100 * MS, 20 * MS  # what clogs a disk is sent before, and ends after
OWN_IO_TIMES = 2  # of its usual load, for the job to have asked for more
MEMORY_EVENTS_PER_S = 10  # a cgroup whose page cache fills its limit hits it now and then
RECLAIM_LEAD_NS = 500 * MS  # an allocator starts before its victim notices
PAGING_SHARE = 0.1  # of the loss in stalls, for paging to take its CPU time along
PAGING_CPU_TIMES = 2  # lab: of the stalls at most, so that real extra work still shows

# GPU. These have met only the simulated device.
SEEN_WAIT_SHARE = 0.05  # of a span: calls that return at once show no wait, whatever their name
BUSY_LOSS_SHARE = 0.1  # of the time: a smaller change in the GPU's use is noise
BUSY_COVER_SHARE = 0.8  # of the time in spans, or the GPU idles for lack of requests
KERNEL_LEAD_SHARE = 0.1  # of hundreds of kernels, one with less is not worth a look
KERNEL_USUAL_TIMES = 1.1  # the other kernels, for one that grew not to be a slower GPU
SPIN_SHARE = 0.25  # of the loss on the CPU, for an unseen wait to be suspected
GPU_SENSOR_LAG_NS = 100 * MS  # its clock is read this often
GPU_USE_PERIOD_NS = SECOND  # NVML averages a process's use over about this long
USUAL_PACE_SHARE = 0.1  # steps this near the median leave the GPU's use as it usually is
GPU_FAULT_SLACK_NS = SECOND  # an Xid is reported about when it strikes
GPU_IN_USE_NS = 30 * SECOND  # a fault is the job's if it had that GPU this recently
CLOCK_DROP_SHARE = 0.04  # boost moves the clock by a few steps of 15 MHz
NEW_REASON_SHARE = 0.1  # of the time: one sample in a second
CLOCK_EXPLAINS_SHARE = 0.35  # of the wait: the sensor is coarse, so it then gets the rest too
USER_EXPLAINS_SHARE = 0.2  # of the wait, for another process's use to matter
LINK_DROP_SHARE = 0.1  # less than the smallest step, from generation 5 to 4
REPLAYS_PER_S = 10  # a healthy link replays a few
BUSY_PCIE_BYTES_PER_S, BUSY_PCIE_TIMES = 1e9, 1.3  # beyond the counter's own swings
BRIEF_GPU_NS = 300 * MS  # three samples of the clock
FULL_PERCENT = 100  # NVML's unit

# Start-up and crowding
MAX_START_NS = 20 * 60 * SECOND  # a first call after this long has no start-up before it
START_TICK_NS = 10 * MS  # /proc rounds a process's start down to a tick
CROWDED_SHARE, FILLED_SHARE = 0.25, 0.8  # of a span queued, on CPUs that the job keeps this busy
MIN_IDLE_CPUS, CROWDING_SPANS = 0.7, 1000  # about one; cost

# The published method, whose settings its paper does not give
CORRELATION_WINDOW_NS, MAX_LAG_NS = 5 * SECOND, 200 * MS  # around an incident; a slow sensor's lag
BASELINE_BEFORE_NS, BASELINE_AFTER_NS = 30 * SECOND, 10 * SECOND  # many windows
SPIKE_SIGMAS, MIN_CORRELATION = 3, 0.3  # the usual bars for an outlier and a moderate correlation
SMOOTHING_NS, MAX_POINTS = 100 * MS, 20_000  # ten samples; cost
MAX_LOG_GAP_NS = 30 * SECOND  # nvidia-smi's logs can be this coarse
MIN_BASELINE_POINTS = 3  # fewer have no spread
TRIM_QUANTILE = 0.1  # a neighbour may have been busy earlier without hurting
SPIKE_QUANTILE = 0.8  # an incident in bursts is high for only part of its time
BUSY_GPU_SHARE = 0.7  # of its usual use: an idle GPU lowers its clock too
# The least spread to assume, in each signal's own unit: a flat baseline makes any blip a spike.
NOISE = {
    "switches": 200,
    "pressure": 0.02,
    "brief_share": 0.005,
    "steal": 0.03,
    "softirqs": 100,
    "rdma_waits": 3e4,
    "rdma_notices": 30,
    "disk_bytes": 2e6,
    "disk_queue_ns": 0.05 * SECOND,
    "link_queue": 50,
    "requests": 0.5,
    "preemptions": 0.1,
    "clock_mhz": 15,
    "celsius": 2,
    "gpu_bytes": 5e7,
    "percent": 5,
    "pcie_bytes": 2e8,
}

# Ranks
MIN_STEPS, MIN_COMPARED_STEPS = 4, 3  # the ends of three whole steps, which give a median
MAX_CELLS, SIGMA_CELLS = 200_000_000, 1_000_000  # cost: ranks times steps
BLOCK_CELLS, BLOCK_STEPS = 250_000, 100  # cost: of those at once
TYPICAL_CELLS, MAX_TIMED_RANKS = 10_000_000, 500  # cost: these give the median of many more
RANK_RUN_NS = 600 * SECOND  # cost: of a node's ledger in memory at once
MAX_DRIFT_SHARE = 1e-3  # twice what NTP may slew
MAX_MISFIT_SHARE = 0.25  # of a step: beyond that the ranks do not wait for each other
EDGE_STEPS, SLOPE_PARTS, TRIED_SHIFTS = 20, 8, 8  # enough for a median; long lags; cost
JITTER_TIMES = 3  # of the median change, so that one long incident does not decide a match
NOTABLE_OFFSET_NS = 100 * MS  # NTP does far better
MARKED_WAIT_QUANTILE = 0.99  # a rarer long mark may be a launch that lost its CPU
REGULAR_SHARE = 0.8  # of the steps with a marked collective, for the marks to be used
UNSEEN_STEP_SHARE = 0.25  # a step with more of it unrecorded is left out
STEADY_SHARE, STEADY_SIGMAS = 0.05, 5.6  # of a step; 4.5 standard errors of a median
MANY_RANKS, EDGE_QUANTILE, EDGE_TIMES = 8, 0.4, 5.9  # among many, some are always at the edge
RANK_SPIKE_SHARE, RANK_SPIKE_SIGMAS = 0.15, 5  # of a step; chance gives 5 sigma once in millions
LEAST_LATE_NS, LEAST_TOTAL_NS = MS / 2, 200 * MS  # a collective's own jitter; any host stalls
LEAST_STEPS_LOST = 10  # a shared host stalls any rank now and then
LATE_STEP_SHARE = 0.25  # of a steady rank's lateness, for a step to count
LEAD_TIMES, LEAD_FLOOR_SHARE = 3, 0.1  # over any unnamed rank; of the worst one
MOST_OCCASIONS, HABIT_EPISODES = 3, 5  # more one-off delays are one that moves; fewer are chance
OTHERS_QUANTILE = 0.75  # of the other ranks' delays: what often happens to any of them
NODE_SHARE = 0.75  # of a host's ranks, for the host to be the one that was slow
SPREAD_QUANTILE, OWN_ZEROS_SHARE, SPREAD_TIMES = 0.6, 0.3, 1.1  # sigma, past the median's zeros
QUIET_SPREAD_TIMES = 2.5  # of the quiet steps' spread: a late rank must not set its own bar
MOVING_SHARE, MOVING_NS = 0.02, 10 * MS  # of the run: less is not worth a remark
LATE_EXPLAINS_SHARE = 0.4  # of another rank's loss, for a late rank to be what it waited for
ONLY_WAITED_SHARE = 0.25  # of its loss: a rank that was less late than this only waited
STEP_EDGE_NS = MS // 10  # keeps an incident's edges inside its own steps
ALIKE_TIMES, BY_DESIGN_TIMES = 1.25, 1.1  # the same extra work; a group that is slower
MAX_GROUP_REMARKS = 3  # cost
PAIR_USUAL_QUANTILE = 0.2  # of two ranks, one may be late in most steps
MIN_HANG_NS, MIN_HANG_STEPS = 2 * SECOND, 5  # longer than a stall that ends by itself
RECENT_STEPS = 200  # cost
CUT_OFF_NS = 600 * MS  # a thread seen this near the recording's end outlived it
