"""Spans from a job's rings and from its output."""
