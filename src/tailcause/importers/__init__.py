"""Reads users' files into the model's tables."""
