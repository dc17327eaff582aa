"""Loads a model's components onto devices, and caches what requests name beside it."""
