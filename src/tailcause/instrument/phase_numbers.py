"""How the ring tells of a phase that a GPU went through.

The event's `size` is the phase, and in place of the queue are the seconds by which the GPU ended it
after the host did.
"""

GPU_PHASE = 0x4010
DATA, COPY, FORWARD, BACKWARD, COMMUNICATION, GRAPH, OPTIMIZER, OTHER = range(32, 40)
