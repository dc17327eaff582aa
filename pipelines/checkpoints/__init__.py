"""Finds model files and identifies what they hold. It imports no torch."""
