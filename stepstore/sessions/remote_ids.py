"""The workflow id that `store.remote` gives the runs of a thread."""

from stepstore._util.text import name_digest

CALL_WITHOUT_THREAD = "stepstore-call/"
"""Starts the workflow id of a call that names no thread, which is also its session's id."""
_LONGEST_NAME = 200


def remote_workflow_id(thread: str) -> str:
    if thread.isprintable() and len(thread.encode()) <= _LONGEST_NAME:
        return f"stepstore-thread/{thread}"
    return f"stepstore-thread#{name_digest(thread).hex}"
