-- When a checkpointer last loaded the session. It has no index, so that setting it is cheap.
ALTER TABLE stepstore._scope ADD loaded_at timestamptz;

-- A run that has so far only loaded threads. It has a row so that the reconciler sees it end, and
-- its `session` is its own workflow's scope until it serves a real one.
ALTER TABLE stepstore._run ADD only_loaded boolean NOT NULL DEFAULT false;

-- A workflow that has received a session's content, whether or not it ran any of its steps.
CREATE TABLE stepstore._reader (
    session uuid,  -- The digest, since a thread can be loaded before it has a scope.
    workflow bigint REFERENCES stepstore._scope ON DELETE CASCADE,
    PRIMARY KEY (session, workflow)
);
CREATE INDEX ON stepstore._reader (workflow);

-- The key of the digests that `retention_log` shows. It is made with the first row of the log, so
-- that stores cloned from one empty template do not share it.
CREATE TABLE stepstore._log_key (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    key bytea NOT NULL DEFAULT uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())
);
INSERT INTO stepstore._log_key (only_row) SELECT true FROM stepstore._log LIMIT 1;

-- A hold on the id of a workflow protected nothing, so it passes to the sessions that it served.
WITH served AS (
    SELECT DISTINCT h.session AS workflow, served.session, h.placed_at, h.reason
    FROM stepstore._hold h JOIN stepstore._scope w ON w.id = h.session, LATERAL (
        SELECT session FROM stepstore._session_run
        WHERE run = ANY (ARRAY(SELECT id FROM stepstore._run WHERE workflow = w.id))
        UNION SELECT session FROM stepstore._pruned_workflow WHERE workflow = w.id
    ) served
    WHERE w.active_at IS NULL AND served.session <> w.id
), passed AS (
    INSERT INTO stepstore._hold (session, placed_at, reason)
    SELECT session, placed_at, reason FROM served ORDER BY placed_at ON CONFLICT DO NOTHING
)
DELETE FROM stepstore._hold
WHERE session IN (SELECT workflow FROM served) AND session NOT IN (SELECT session FROM served);
