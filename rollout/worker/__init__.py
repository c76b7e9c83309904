"""One rank: its step loop, memory, sampler and weight receiver."""
