"""Recordings: the requests of an unmodified agent, kept as the token ids that the model saw and drew."""
