"""The networks of `diffusers` and `transformers`, as modules from tensors to tuples of tensors."""
