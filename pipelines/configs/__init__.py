"""Architectures that several families share: their configs from tensor shapes, and key maps."""
