"""Prompt syntax, tokenizers and text encoding."""
