"""The networks that several families share, as modules from tensors to tuples of tensors."""
