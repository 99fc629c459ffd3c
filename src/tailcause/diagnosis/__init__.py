"""Pure functions from telemetry to findings."""
