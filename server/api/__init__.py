"""The HTTP API: the native routes, and those that imitate other servers (`compat`)."""
