"""The mathematics of a joint model in PyTensor, and the compiled kernels under it."""
