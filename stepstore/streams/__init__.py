"""The stored chunks of graph runs: written by workers, and followed by readers anywhere."""
