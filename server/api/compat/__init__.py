"""Other programs' APIs. Each only translates to and from the native requests."""
