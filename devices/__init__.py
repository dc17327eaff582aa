"""Hardware, and how to run a module on it."""
