"""Messages, tool calls and the words that search finds them by."""
