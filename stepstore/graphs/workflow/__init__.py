"""All that Temporal replays. It follows recorded plans, and runs no code of any graph."""
