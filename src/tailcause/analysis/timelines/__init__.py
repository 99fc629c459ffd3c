"""Each thread's time by state, and the part of it that belongs to a span."""
