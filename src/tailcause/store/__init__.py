"""Recordings and the agent's history: whatever telemetry is read back from."""
