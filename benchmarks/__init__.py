"""Benchmarks of speed, parity and fault tolerance. Not part of the installed package."""
