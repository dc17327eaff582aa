"""Quantized weights. `method.py` says what a format provides, and `methods/` has the formats."""
