"""SQL that removes a thread's checkpoints, except those that the rest still need."""

# A DeltaChannel is rebuilt from the writes of earlier checkpoints, so those stay as well.
_DROPPED = """
WITH RECURSIVE kept (ref, ns, parent_id, ancestors) AS (
    SELECT ref, ns, parent_id, ancestors_needed FROM (
        SELECT *, row_number() OVER (PARTITION BY ns ORDER BY id DESC) AS age
        FROM stepstore._checkpoint WHERE session = :session
    ) ranked WHERE {kept}
    UNION
    SELECT parent.ref, parent.ns, parent.parent_id, kept.ancestors - 1
    FROM kept JOIN stepstore._checkpoint parent
        ON (parent.session, parent.ns, parent.id) = (:session, kept.ns, kept.parent_id)
    WHERE kept.ancestors > 0
), dropped AS (
    SELECT ref, document FROM stepstore._checkpoint
    WHERE session = :session AND ref NOT IN (SELECT ref FROM kept)
)"""
_DELETE = """, writes AS (
    DELETE FROM stepstore._checkpoint_write
    WHERE session = :session AND checkpoint IN (SELECT ref FROM dropped)
)
DELETE FROM stepstore._checkpoint WHERE ref IN (SELECT ref FROM dropped)
"""
_BUT_LAST = _DROPPED.format(kept="age <= :keep")

KEEP_LAST = _BUT_LAST + _DELETE
DROP_GRAPH_RUNS = _DROPPED.format(kept="graph_run IS NULL OR graph_run <> ALL (:runs)") + _DELETE
MEASURE = f"""{_BUT_LAST}
SELECT (SELECT count(*) FROM dropped), coalesce(sum(stored_size), 0) FROM stepstore._sized_blob
WHERE id = ANY (ARRAY(
    SELECT document FROM dropped
    UNION SELECT blob FROM stepstore._checkpoint_value WHERE checkpoint IN (SELECT ref FROM dropped)
))
"""
"""How many checkpoints `KEEP_LAST` would drop, and the bytes that they pin."""
