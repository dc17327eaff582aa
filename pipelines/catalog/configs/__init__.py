"""Recognises each kind of network by its tensors, and infers its config from their shapes."""
