"""The C source of the x86 kernels, and the loader for its builds."""
