"""Finds the spans that were slow, had far more to do, or failed in a run."""
