-- Every view of this revision. A public one is replaced in place, which keeps its grants, its
-- comments and users' own views on it. So a new column goes at the end, with a COMMENT.

-- Every blob that a step, a checkpoint or a recorded call keeps alive.
CREATE OR REPLACE VIEW _pin AS
SELECT input AS blob, session FROM _attempt WHERE input IS NOT NULL
UNION ALL SELECT result, session FROM _attempt WHERE result IS NOT NULL
UNION ALL SELECT document, session FROM _checkpoint
UNION ALL SELECT v.blob, c.session FROM _checkpoint_value v JOIN _checkpoint c ON c.ref = v.checkpoint
UNION ALL SELECT blob, session FROM _checkpoint_write
UNION ALL SELECT blob, session FROM _call WHERE session IS NOT NULL
UNION ALL SELECT c.blob, r.session FROM _call c JOIN _run r ON r.id = c.run WHERE c.session IS NULL;

-- Each blob with its base and each of its parts.
CREATE OR REPLACE VIEW _blob_dependency AS
SELECT id AS blob, base FROM _blob WHERE base IS NOT NULL
UNION ALL SELECT blob, part FROM _blob_part;

CREATE OR REPLACE VIEW _sized_blob AS
SELECT b.id, b.scope, b.size, b.stored_at, o.in_s3,
    coalesce(octet_length(b.body), o.size) AS stored_size
FROM _blob b LEFT JOIN _object o ON o.url = b.object;

-- Which runs served which sessions. One workflow can serve several threads. Loading is not serving.
CREATE OR REPLACE VIEW _session_run AS
SELECT session, id AS run FROM _run WHERE NOT only_loaded
UNION SELECT session, run FROM _attempt
UNION SELECT session, run FROM _checkpoint WHERE run IS NOT NULL;

-- `is_final` picks the one attempt that stands for a step: the one that Temporal accepted or, until
-- that is known, the latest.
CREATE VIEW _attempt_status AS
SELECT a.*, r.workflow, CASE WHEN r.workflow IS NOT NULL THEN r.id::text END AS run_id,
    CASE WHEN a.pass = r.passes AND a.status IN ('completed', 'interrupted')
        THEN 'reported' ELSE a.status END AS shown_status,
    NOT a.rejected AND ((a.kind = 'activity' AND a.pass < r.passes) OR NOT EXISTS (
        SELECT FROM _attempt other
        WHERE other.run = a.run AND other.key = a.key AND NOT other.rejected
            AND (other.attempt > a.attempt OR (other.kind = 'activity' AND other.pass < r.passes))
        OFFSET 0  -- Keeps this a probe by key, for the few rows that need one.
    )) AS is_final
FROM _attempt a JOIN _run r ON r.id = a.run;

CREATE OR REPLACE VIEW steps AS
SELECT s.namespace, s.name AS session_id, w.name AS workflow_id,
    a.run_id,
    split_part(a.key, chr(31), 1) COLLATE "default" AS activity_id,
    a.kind, a.graph, a.node, a.step, coalesce(a.path, '') AS task_path,
    coalesce(a.checkpoint_ns, '') AS checkpoint_ns, a.checkpoint_id::text AS checkpoint_id,
    a.attempt, a.shown_status AS status, a.started_at, a.ended_at,
    a.ended_at - a.started_at AS duration, a.delta, a.delta_complete, a.error,
    a.inherited_from::text AS inherited_from_run_id
FROM _attempt_status a
JOIN _scope s ON s.id = a.session
LEFT JOIN _scope w ON w.id = a.workflow
WHERE a.is_final;

CREATE OR REPLACE VIEW attempts AS
SELECT s.namespace, s.name AS session_id, w.name AS workflow_id,
    a.run_id,
    split_part(a.key, chr(31), 1) COLLATE "default" AS activity_id,
    a.graph, a.node, a.attempt, a.is_final, a.shown_status AS status,
    a.started_at, a.ended_at, a.ended_at - a.started_at AS duration, a.error,
    (SELECT sum((u ->> 'in')::bigint + (u ->> 'out')::bigint)::bigint
        FROM jsonb_array_elements(a.usage) u) AS tokens
FROM _attempt_status a
JOIN _scope s ON s.id = a.session
LEFT JOIN _scope w ON w.id = a.workflow
WHERE a.inherited_from IS NULL;

CREATE VIEW _run_summary AS
SELECT r.id, w.namespace, s.name AS session_id, w.name AS workflow_id,
    CASE WHEN r.workflow IS NOT NULL THEN r.id::text END AS run_id,
    r.workflow_type, r.status, r.started_at, r.closed_at,
    (SELECT count(*) FROM _attempt_status a
        WHERE a.run = r.id AND a.is_final AND a.inherited_from IS NULL) AS steps,
    r.reconciled_at, r.reconciled_event AS reconciled_event_id,
    CASE WHEN r.due_at IS NOT NULL THEN greatest(now() - r.due_at, '0') END AS reconcile_lag,
    r.due_at IS NULL AND r.status <> 'unknown' AS history_complete, r.only_loaded
FROM _run r
JOIN _scope w ON w.id = r.workflow
JOIN _scope s ON s.id = r.session;

CREATE OR REPLACE VIEW runs AS
SELECT namespace, session_id, workflow_id, run_id, workflow_type, status, started_at, closed_at,
    steps, reconciled_at, reconciled_event_id, reconcile_lag, history_complete
FROM _run_summary WHERE NOT only_loaded;

CREATE VIEW _session_summary AS
SELECT s.id, s.digest, own.active_at, own.loaded_at, s.exact_name, s.namespace, s.name AS session_id,
    CASE
        WHEN r.last_status IN ('failed', 'cancelled', 'terminated', 'timed_out') AND NOT r.open
            THEN r.last_status
        WHEN a.interrupted AND EXISTS (
            SELECT FROM _attempt_status asked
            WHERE asked.session = s.id AND asked.is_final AND asked.status = 'interrupted'
                AND NOT EXISTS (
                    SELECT FROM _attempt later
                    WHERE later.session = s.id AND later.started_at > asked.started_at
                        AND later.kind <> 'update'
                        AND (later.checkpoint_id IS DISTINCT FROM asked.checkpoint_id
                            OR (later.node, later.path) IS NOT DISTINCT FROM (asked.node, asked.path))
                )
        ) THEN 'waiting'
        WHEN r.open THEN 'running'
        ELSE coalesce(r.last_status, 'idle')
    END AS status,
    coalesce(a.graphs, '{}') AS graphs,
    coalesce(least(a.first_at, c.first_at, r.first_at), own.active_at) AS started_at,
    coalesce(greatest(a.last_at, c.last_at, r.last_at), own.active_at) AS last_active_at,
    r.runs, a.steps, a.failed_steps, c.checkpoints, c.forks,
    EXISTS (SELECT FROM _hold WHERE session = s.id) AS held
FROM _session own JOIN _scope s ON s.id = own.id,
LATERAL (
    SELECT count(*) AS steps,
        count(*) FILTER (WHERE status IN ('failed', 'timed_out')) AS failed_steps,
        bool_or(status = 'interrupted') AS interrupted,
        array_agg(DISTINCT graph) FILTER (WHERE graph IS NOT NULL) AS graphs,
        min(started_at) AS first_at, max(coalesce(ended_at, started_at)) AS last_at
    FROM _attempt_status WHERE session = s.id AND is_final AND inherited_from IS NULL
) a,
LATERAL (
    SELECT count(*) AS checkpoints, count(*) - count(DISTINCT (ns, parent_id)) AS forks,
        min(written_at) AS first_at, max(written_at) AS last_at
    FROM _checkpoint WHERE session = s.id
) c,
LATERAL (
    SELECT count(*) AS runs, coalesce(bool_or(status = 'running'), false) AS open,
        (array_agg(status ORDER BY closed_at DESC))[1] AS last_status,
        min(started_at) AS first_at, max(coalesce(closed_at, started_at)) AS last_at
    FROM _run
    WHERE id = ANY (ARRAY(SELECT run FROM _session_run WHERE session = s.id))
        AND workflow IS NOT NULL
) r;

CREATE OR REPLACE VIEW sessions AS
SELECT namespace, session_id, status, graphs, started_at, last_active_at,
    runs, steps, failed_steps, checkpoints, forks, held
FROM _session_summary;

CREATE OR REPLACE VIEW node_stats AS
SELECT namespace, graph, node, count(*) AS runs,
    count(*) FILTER (WHERE status IN ('failed', 'timed_out')) AS failures,
    avg((status IN ('failed', 'timed_out'))::int)::float8 AS failure_rate,
    sum(attempt - 1) AS retries,
    avg((attempt > 1)::int)::float8 AS retry_rate,
    percentile_cont(0.5) WITHIN GROUP (ORDER BY extract(epoch FROM duration)) AS p50_seconds,
    percentile_cont(0.95) WITHIN GROUP (ORDER BY extract(epoch FROM duration)) AS p95_seconds
FROM steps
WHERE inherited_from_run_id IS NULL AND status <> 'running' AND kind NOT IN ('cached', 'update')
GROUP BY namespace, graph, node;

-- A message is known by its id. One that first appeared without an id is known by its
-- fingerprint, since a reducer may give it an id later; equal messages from the branches of one
-- node in one superstep are separate calls.
CREATE OR REPLACE VIEW token_usage AS
WITH seen AS (
    SELECT a.session, a.graph, a.node, a.checkpoint_id, a.ended_at, u.*,
        row_number() OVER (PARTITION BY a.session, u.id ORDER BY a.ended_at, a.pass DESC) AS nth,
        first_value(u.id) OVER alike AS first_id,
        first_value(a.node) OVER alike AS first_node,
        first_value(coalesce(a.checkpoint_id::text, a.key)) OVER alike
            = coalesce(a.checkpoint_id::text, a.key) AS in_first_superstep
    FROM _attempt_status a,
        jsonb_to_recordset(a.usage)
            AS u(id text, print text, model text, "in" bigint, "out" bigint, cached bigint)
    WHERE a.usage IS NOT NULL AND a.is_final AND a.inherited_from IS NULL
    WINDOW alike AS (PARTITION BY a.session, u.print ORDER BY a.ended_at, a.pass DESC)
)
SELECT s.namespace, s.name AS session_id, u.graph, u.node, u.model,
    (u.ended_at AT TIME ZONE 'UTC')::date AS day, count(*) AS calls,
    sum(u."in")::bigint AS input_tokens, sum(u.cached)::bigint AS cached_input_tokens,
    sum(u."out")::bigint AS output_tokens, sum(u."in" + u."out")::bigint AS total_tokens,
    trim_scale(sum((u."in" - u.cached) * p.input_per_million + u."out" * p.output_per_million
        + u.cached * coalesce(p.cached_input_per_million, p.input_per_million)) * 0.000001) AS cost
FROM seen u
JOIN _scope s ON s.id = u.session
LEFT JOIN model_prices p ON p.model = u.model
WHERE CASE WHEN u.id IS NOT NULL THEN u.nth = 1 AND u.first_id IS NOT NULL
    ELSE u.first_id IS NULL AND u.first_node = u.node AND u.in_first_superstep END
GROUP BY s.namespace, s.name, u.graph, u.node, u.model, day;

-- A workflow's blobs count for the first session that it served. Written from the session's side, so
-- that a condition on `session_id` or `scope` reads only those blobs.
CREATE OR REPLACE VIEW storage_usage AS
SELECT owned.namespace, owned.session_id, owned.scope, b.blobs, b.payload_bytes, b.stored_bytes, b.s3_bytes
FROM (
    SELECT w.id, w.namespace, served.name AS session_id, w.name AS scope
    FROM _scope served JOIN _run r ON r.session = served.id JOIN _scope w ON w.id = r.workflow
    WHERE r.id = (SELECT id FROM _run WHERE workflow = r.workflow ORDER BY started_at, id LIMIT 1)
    UNION ALL
    SELECT id, namespace, name, name FROM _scope s
    WHERE NOT EXISTS (SELECT FROM _run WHERE workflow = s.id)
) owned, LATERAL (
    SELECT count(*) AS blobs, sum(size) AS payload_bytes, sum(stored_size) AS stored_bytes,
        coalesce(sum(stored_size) FILTER (WHERE in_s3), 0) AS s3_bytes
    FROM _sized_blob WHERE scope = owned.id
) b
WHERE b.blobs > 0;

-- Core Postgres has no HMAC. The input has a fixed length, so a hash with the key in front serves.
CREATE FUNCTION _keyed(key bytea, digest uuid) RETURNS uuid LANGUAGE sql IMMUTABLE
RETURN CAST(encode(substr(sha256(key || uuid_send(digest)), 1, 16), 'hex') AS uuid);

-- The view applies the key, so that it covers every row, whichever release wrote it.
CREATE OR REPLACE VIEW retention_log AS
SELECT started_at, ended_at, role, action, outcome, CASE
    WHEN details ? 'session' THEN details || jsonb_build_object(
        'session', (SELECT _keyed(key, CAST(details ->> 'session' AS uuid)) FROM _log_key))
    WHEN jsonb_typeof(details -> 'sessions') = 'array' THEN details || jsonb_build_object(
        'sessions', ARRAY(
            SELECT _keyed(key, CAST(digest AS uuid))
            FROM _log_key, jsonb_array_elements_text(details -> 'sessions') digest))
    ELSE details END AS details
FROM _log;
COMMENT ON COLUMN retention_log.details IS 'What it removed. Sessions appear only as keyed digests.';

-- It reads the key with its caller's rights, so a role that has only the views cannot use it.
CREATE FUNCTION log_digest(namespace text, session_id text) RETURNS text LANGUAGE sql STABLE
RETURN (
    SELECT CAST(_keyed(key, CAST(encode(substr(sha256(
        int8send(length(n)) || n || int8send(length(s)) || s), 1, 16), 'hex') AS uuid)) AS text)
    FROM _log_key, convert_to(namespace, 'UTF8') n, convert_to(session_id, 'UTF8') s
);

DROP VIEW _old_session, _old_run_summary, _old_judged;
ALTER TABLE _scope DROP active_at;

-- A role that may use the blobs is a worker's or a job's, and gets the same on what is new here.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT CAST(new.oid AS regclass) AS relation, acl.privilege_type,
            CASE WHEN acl.grantee = 0 THEN 'PUBLIC' ELSE CAST(CAST(acl.grantee AS regrole) AS text) END AS role
        FROM pg_class blob, aclexplode(blob.relacl) acl, pg_class new
        WHERE blob.oid = CAST('_blob' AS regclass) AND acl.grantee <> new.relowner
            AND new.relnamespace = blob.relnamespace AND new.relkind IN ('r', 'v')
            -- This revision made `_compatibility` first.
            AND new.xmin = (SELECT xmin FROM _compatibility) AND new.oid >= CAST('_compatibility' AS regclass)
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', granted.privilege_type, granted.relation, granted.role);
    END LOOP;
END $$;
