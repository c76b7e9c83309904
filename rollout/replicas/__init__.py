"""Several engines as one: those that `dp_size` starts, or those behind a client's URLs."""
