"""Circuits: why heads look where they do, and tests on the real model."""
