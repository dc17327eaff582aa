"""A torch back end on OpenCL: a tensor subclass, and the kernels that it dispatches to."""
