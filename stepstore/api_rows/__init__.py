"""What the Agent Server's API keeps besides sessions: its threads, runs, assistants and crons.

The rows of a thread hang from its session, so `prune` and `erase` take them along.
"""
