"""`store.remote`: starts, follows and stops runs from a backend."""
