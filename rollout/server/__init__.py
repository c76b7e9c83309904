"""HTTP: the native routes, and the dialects that translate into the same commands."""
