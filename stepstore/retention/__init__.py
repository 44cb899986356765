"""gc, prune, erase, holds, verify and rekey. Leftover garbage is acceptable; a lost blob is not."""
