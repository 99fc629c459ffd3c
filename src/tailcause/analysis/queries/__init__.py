"""The questions that a diagnosis asks of the breakdown."""
