-- Loading a thread is not serving it.
CREATE OR REPLACE VIEW stepstore._session_run AS
SELECT session, id AS run FROM stepstore._run WHERE NOT only_loaded
UNION SELECT session, run FROM stepstore._attempt
UNION SELECT session, run FROM stepstore._checkpoint WHERE run IS NOT NULL;

CREATE OR REPLACE VIEW stepstore.runs AS
SELECT namespace, session_id, workflow_id, run_id, workflow_type, status, started_at, closed_at,
    steps, reconciled_at, reconciled_event_id, reconcile_lag, history_complete
FROM stepstore._run_summary summary
WHERE NOT EXISTS (SELECT FROM stepstore._run WHERE id = summary.id AND only_loaded);

-- Core Postgres has no HMAC. The input has a fixed length, so a hash with the key in front serves.
CREATE FUNCTION stepstore._keyed(key bytea, digest uuid) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT CAST(encode(substr(sha256(key || uuid_send(digest)), 1, 16), 'hex') AS uuid)
$$;

-- The view applies the key, so that it covers every row, whichever release wrote it.
CREATE OR REPLACE VIEW stepstore.retention_log AS
SELECT started_at, ended_at, role, action, outcome, CASE
    WHEN details ? 'session' THEN details || jsonb_build_object(
        'session', (
            SELECT stepstore._keyed(key, CAST(details ->> 'session' AS uuid))
            FROM stepstore._log_key))
    WHEN jsonb_typeof(details -> 'sessions') = 'array' THEN details || jsonb_build_object(
        'sessions', ARRAY(
            SELECT stepstore._keyed(key, CAST(digest AS uuid))
            FROM stepstore._log_key, jsonb_array_elements_text(details -> 'sessions') digest))
    ELSE details END AS details
FROM stepstore._log;
COMMENT ON COLUMN stepstore.retention_log.details
    IS 'What it removed. Sessions appear only as keyed digests.';

-- It reads the key with its caller's rights, so a role that has only the views cannot use it.
CREATE FUNCTION stepstore.log_digest(namespace text, session_id text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CAST(stepstore._keyed(key, CAST(encode(substr(sha256(
        int8send(length(n)) || n || int8send(length(s)) || s), 1, 16), 'hex') AS uuid)) AS text)
    FROM stepstore._log_key, convert_to(namespace, 'UTF8') n, convert_to(session_id, 'UTF8') s
$$;
