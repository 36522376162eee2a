"""Experiments on the real model: patches, and the search for a circuit."""
