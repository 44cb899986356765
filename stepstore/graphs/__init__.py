"""Runs compiled LangGraph graphs on Temporal.

`client` starts and follows runs, `workflow` is all that Temporal replays, and `runner` runs
LangGraph's loop and its nodes on a worker. `queue` gives each thread one run at a time.
"""
