"""One file for each kind of lost time: why it grew, and who did it."""
