"""Paths: their sums and counts, and the search for the largest."""
