"""Each module's `claims(comparison, losses)` says which losses its evidence can explain.

The registry names them. They see only the job's scope, and never each other.
"""
