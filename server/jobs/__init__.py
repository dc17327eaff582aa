"""Submitted jobs, which outlive the process that accepted them."""
