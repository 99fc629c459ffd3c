"""Workloads and fault generators. Each runs as a process of its own, with JSON arguments."""
