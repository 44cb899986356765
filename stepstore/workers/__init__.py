"""Temporal workers: the maintenance worker, and the demo agent with its worker."""
