"""The stored chunks of remote runs: written by workers, and followed by readers anywhere."""
