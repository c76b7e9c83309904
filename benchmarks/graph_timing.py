"""Times kernels in a CUDA graph, as a step runs them, so that the host's time is left out."""

import torch

from rollout.bench.roofline import best_seconds


def graph_seconds(job, device, num_calls=20):
    """Returns the time of one call of `job`. On CPU, where a script is only rehearsed, it is called once."""
    if device.type == "cpu":
        return best_seconds(job, repeats=1)
    job()  # compiles it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(num_calls):
            job()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return sorted(times)[len(times) // 2] / num_calls
