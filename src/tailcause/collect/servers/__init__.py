"""Requests from a server's own traces and metrics."""
