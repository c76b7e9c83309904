"""What `rollout bench` measures."""
