"""HTTP: the native routes, over the same front as the embedded engine."""
