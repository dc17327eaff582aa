"""Noise, schedules and samplers."""
