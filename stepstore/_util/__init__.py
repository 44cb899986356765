"""Plumbing that knows nothing of blobs, steps or checkpoints."""
