"""Weight syncs: the copy plan, transactions, and both ends of each transport."""
