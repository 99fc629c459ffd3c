"""How the ring tells of a phase that a GPU went through.

The event's `size` is the phase, and in place of the queue are the seconds by which the GPU ended it
after the host did.
"""

GPU_PHASE = 0x4010
DATA, COPY, FORWARD, BACKWARD, COMMUNICATION, GRAPH, OPTIMIZER, OTHER = range(32, 40)
# Other events of a GPU job. The `size` of the last is how often the allocator freed its cache.
AWAITING_GPU, AWAITING_WORKERS, FLUSHING = range(0x4011, 0x4014)
