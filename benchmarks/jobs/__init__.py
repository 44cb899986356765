"""Work that runs in a process of its own, so that its peak memory is its own."""
