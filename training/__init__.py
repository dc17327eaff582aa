"""Trains the built-in demo model. Not part of the installed package."""
