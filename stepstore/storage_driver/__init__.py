"""Blobs: payloads stored as diffs in Postgres or S3, and the StorageDriver over them."""
