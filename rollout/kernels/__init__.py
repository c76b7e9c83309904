"""One small op interface (`interface.Ops`) and its implementations."""
