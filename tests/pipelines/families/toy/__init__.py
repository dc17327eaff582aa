"""A whole model family in one folder. docs/architecture.md walks through it."""
