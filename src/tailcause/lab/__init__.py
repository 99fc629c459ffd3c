"""Workloads, faults and scoring. Nothing that collects or diagnoses imports this."""
