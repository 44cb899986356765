"""`store.history`: typed reads of sessions, steps, messages and totals."""
