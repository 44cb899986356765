"""Stored values: the serializer that keeps their types, and a reader that gives plain data."""
