"""Decides which workers run, and where each component of a model is placed."""
