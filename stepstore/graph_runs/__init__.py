"""The row of each call of a graph. These rows decide which run has a thread, and which is next."""
