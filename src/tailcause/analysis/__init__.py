"""From stores to verdicts, with no I/O, no clock, no charts and no English."""
