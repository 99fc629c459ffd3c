"""Compares the ranks of one job: who was late, and who only waited."""
