"""Infers the configs of shared networks from their tensors' shapes. It imports no torch."""
