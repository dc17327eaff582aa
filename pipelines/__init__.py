"""Weights to pictures."""
