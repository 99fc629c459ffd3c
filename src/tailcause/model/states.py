"""Where a thread's wall time goes. The numbers are stored in recordings: never renumber."""

from enum import IntEnum


class State(IntEnum):
    """The comments say what a ledger row's `who` and `what` hold."""

    RUNNING = 0  # who: nanoseconds for a fixed piece of work; what: the CPU, down to THROTTLED
    SOFTIRQ_NET = 1
    SOFTIRQ_OTHER = 2
    STOLEN = 3
    RUNNABLE = 4  # who: the thread that held the CPU
    THROTTLED = 5
    DISK = 6  # who: the waking thread, if any; what: the file system's device
    MEMORY = 7
    NETWORK = 8  # who: the sending process, if local; what: a Call, here and down to ASLEEP
    THREAD = 9  # who: the waking thread
    TIMER = 10
    DEVICE = 11  # woken by an interrupt or a kernel thread
    STOPPED = 12  # what: Call.FREEZER if it was not a signal
    ASLEEP = 13  # the reason was not seen
    GPU = 14  # in a CUDA wait, or the GPU had work queued; what: a GpuFunction or a Phase
    GC = 15  # what: the generation
    IMPORT = 16
    QUEUED = 17  # before any thread took the request
    UNSEEN = 18  # nothing was recorded
    # Only a breakdown has these.
    HELPER = 19  # waiting for a thread that was running, or sleeping by choice
    HOST = 20  # a profiler saw no GPU at work, but not whether the host ran or waited


ON_CPU = (State.RUNNING, State.SOFTIRQ_NET, State.SOFTIRQ_OTHER, State.STOLEN)
READY = (State.RUNNABLE, State.THROTTLED)
# In another thread, these are that thread's own doing and not something that befell it.
OWN_DOING = (State.RUNNING, State.TIMER)
# These hold up whichever of the job's threads needs the same CPU, disk, memory or GPU.
BEFALLING = (*READY, State.STOLEN, State.DISK, State.MEMORY, State.STOPPED, State.GC, State.GPU)
