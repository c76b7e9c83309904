"""CPU kernels in Numba. Activations, KV and sums are float32, and no row's bits depend on the other rows."""
