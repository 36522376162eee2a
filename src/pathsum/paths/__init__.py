"""Paths: patterns that describe them, their sums and counts, and the search for the largest."""
