"""A session's conversation. docs/how-it-works.md says how each message comes to be listed once."""
