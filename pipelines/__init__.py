"""Identifies and loads diffusion models, and generates images and videos with them."""

import devices  # noqa: F401  (installs the hook for release 1's import paths)
