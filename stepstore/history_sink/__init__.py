"""Step rows: written by each activity, corrected from Temporal's history, and read back."""
