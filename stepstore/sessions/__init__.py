"""Namespaces, sessions and runs, and the holds and tombstones on sessions."""
