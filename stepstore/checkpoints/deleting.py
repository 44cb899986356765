"""SQL that deletes a thread's checkpoints and the content of its steps, but not their timings."""

from stepstore.checkpoints import trim

DELETE_THREAD = (
    trim.KEEP_LAST,
    "DELETE FROM stepstore._checkpoint_write WHERE session = :session",
    # An ordinary activity's calls are in no thread, and its retry needs them while its run is open.
    """
    DELETE FROM stepstore._call WHERE session = :session OR (session IS NULL AND run IN (
        SELECT id FROM stepstore._run WHERE due_at IS NULL
            AND id IN (SELECT run FROM stepstore._session_run WHERE session = :session)))
    """,
    # Nothing can answer an open interrupt any more.
    """
    UPDATE stepstore._attempt asked SET status = 'cancelled'
    WHERE session = :session AND status = 'interrupted' AND NOT EXISTS (
        SELECT FROM stepstore._attempt later
        WHERE later.session = :session AND later.started_at > asked.started_at
            AND later.kind <> 'update'
            AND (later.checkpoint_id IS DISTINCT FROM asked.checkpoint_id
                OR (later.node, later.path) IS NOT DISTINCT FROM (asked.node, asked.path)))
    """,
    """
    UPDATE stepstore._attempt SET delta = NULL, delta_complete = false, input = NULL, result = NULL,
        error = split_part(error, ': ', 1)
    WHERE session = :session
    """,
    # A trigger then keeps the content out of activity rows that are written late or again.
    "UPDATE stepstore._scope SET cleared_at = clock_timestamp() WHERE id = :session",
)
"""Takes `session`, and `keep` as 0."""
