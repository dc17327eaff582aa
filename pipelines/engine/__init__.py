"""Continuous batching of forward calls, whatever the model."""
