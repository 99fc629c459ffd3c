"""Views of the same findings."""
