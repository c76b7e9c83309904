"""GPU kernels in Triton. With TRITON_INTERPRET=1 they run, slowly, on CPU tensors."""
