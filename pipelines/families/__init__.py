"""One package for each model family, and the registry that lists them."""
