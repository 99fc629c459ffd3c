"""Turns every source into one table: a row for each piece of time that a span waited for."""
