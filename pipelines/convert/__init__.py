"""Rewrites a weights file in other types."""
