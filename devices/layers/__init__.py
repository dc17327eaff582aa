"""Replacements for torch's layers that keep a weight as stored, and apply LoRAs."""
