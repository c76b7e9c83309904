"""The maths, once for all devices, and the table from checkpoint names to shards."""
