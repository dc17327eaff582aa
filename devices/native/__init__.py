"""Our own kernels for x86 processors, in C. They read weights as their files have them."""
