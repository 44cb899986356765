"""Real Postgres, Temporal and S3 servers on loopback, for trying stepstore and for its tests."""

from stepstore.local.stack import LocalStack

__all__ = ["LocalStack"]
