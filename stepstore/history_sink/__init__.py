"""Step rows: written by each activity, and corrected from Temporal's history."""
