"""Adapters from release 1's interfaces to the current ones. See `devices.legacy`."""
