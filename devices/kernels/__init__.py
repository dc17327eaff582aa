"""Alternative implementations of attention, convolution, norms and activations."""
