"""Decides what each step computes: the queue, KV pages and the prefix cache. It holds no tensors."""
