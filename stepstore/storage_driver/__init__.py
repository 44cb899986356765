"""Blobs: payloads stored as deltas in Postgres or S3, and the StorageDriver over them."""
