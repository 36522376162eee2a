"""Weights in one normal form, the forward pass, and tokens."""
