"""Stored tensors to networks."""
