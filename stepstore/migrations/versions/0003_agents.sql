-- Which agent a step or a model call belongs to. database/tables.py explains the columns.

ALTER TABLE _attempt ADD agent text, ADD details uuid REFERENCES _blob;
CREATE INDEX ON _attempt (details) WHERE details IS NOT NULL;
ALTER TABLE _model_call ADD agent text;

-- An exception in a subgraph also fails the node that called it, and one in a task of the
-- Functional API its entrypoint. This is true of such an outer step, so that the failure counts once.
CREATE FUNCTION _failed_within(
    session bigint, ns text, checkpoint uuid, node text, path text, started_at timestamptz,
    ended_at timestamptz)
RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (
    SELECT FROM _attempt inside
    WHERE inside.session = _failed_within.session AND inside.status IN ('failed', 'timed_out')
        AND NOT inside.rejected
        AND inside.ended_at BETWEEN _failed_within.started_at AND _failed_within.ended_at
        AND (starts_with(inside.checkpoint_ns || ':', concat_ws('|', ns, _failed_within.node) || ':')
            OR (inside.checkpoint_id = checkpoint AND inside.graph = _failed_within.node
                AND inside.node <> inside.graph AND inside.path IS NOT NULL
                AND _failed_within.path IS NULL)));
