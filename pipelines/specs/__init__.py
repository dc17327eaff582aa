"""The types that describe a model family and an identified model. They import no torch."""
