-- `counts` picks the one attempt that stands for a step: the one that Temporal accepted or, until
-- that is known, the latest.
CREATE VIEW stepstore._judged AS
SELECT a.*, r.workflow,
    CASE WHEN a.pass = r.passes AND a.status IN ('completed', 'interrupted')
        THEN 'reported' ELSE a.status END AS shown_status,
    NOT a.rejected AND ((a.kind = 'activity' AND a.pass < r.passes) OR NOT EXISTS (
        SELECT FROM stepstore._attempt other
        WHERE other.run = a.run AND other.key = a.key AND NOT other.rejected
            AND (other.attempt > a.attempt OR (other.kind = 'activity' AND other.pass < r.passes))
        OFFSET 0  -- Keeps this a probe by key, for the few rows that need one.
    )) AS counts
FROM stepstore._attempt a JOIN stepstore._run r ON r.id = a.run;

CREATE VIEW stepstore.steps AS
SELECT s.namespace, s.name AS session_id, w.name AS workflow_id,
    CASE WHEN a.workflow IS NOT NULL THEN a.run::text END AS run_id,
    split_part(a.key, chr(31), 1) COLLATE "default" AS activity_id,
    a.kind, a.graph, a.node, a.step, coalesce(a.path, '') AS task_path,
    coalesce(a.checkpoint_ns, '') AS checkpoint_ns, a.checkpoint_id::text AS checkpoint_id,
    a.attempt, a.shown_status AS status, a.started_at, a.ended_at,
    a.ended_at - a.started_at AS duration, a.delta, a.delta_complete, a.error,
    a.inherited_from::text AS inherited_from_run_id
FROM stepstore._judged a
JOIN stepstore._scope s ON s.id = a.session
LEFT JOIN stepstore._scope w ON w.id = a.workflow
WHERE a.counts;

CREATE VIEW stepstore.attempts AS
SELECT s.namespace, s.name AS session_id, w.name AS workflow_id,
    CASE WHEN a.workflow IS NOT NULL THEN a.run::text END AS run_id,
    split_part(a.key, chr(31), 1) COLLATE "default" AS activity_id,
    a.graph, a.node, a.attempt, a.counts AS is_final, a.shown_status AS status,
    a.started_at, a.ended_at, a.ended_at - a.started_at AS duration, a.error,
    (SELECT sum((u ->> 'in')::bigint + (u ->> 'out')::bigint)::bigint
        FROM jsonb_array_elements(a.usage) u) AS tokens
FROM stepstore._judged a
JOIN stepstore._scope s ON s.id = a.session
LEFT JOIN stepstore._scope w ON w.id = a.workflow
WHERE a.inherited_from IS NULL;

CREATE VIEW stepstore._run_summary AS
SELECT r.id, w.namespace, s.name AS session_id, w.name AS workflow_id, r.id::text AS run_id,
    r.workflow_type, r.status, r.started_at, r.closed_at,
    (SELECT count(*) FROM stepstore._judged a
        WHERE a.run = r.id AND a.counts AND a.inherited_from IS NULL) AS steps,
    r.reconciled_at, r.reconciled_event AS reconciled_event_id,
    CASE WHEN r.due_at IS NOT NULL THEN greatest(now() - r.due_at, '0') END AS reconcile_lag,
    r.due_at IS NULL AND r.status <> 'unknown' AS history_complete
FROM stepstore._run r
JOIN stepstore._scope w ON w.id = r.workflow
JOIN stepstore._scope s ON s.id = r.session;

CREATE VIEW stepstore.runs AS
SELECT namespace, session_id, workflow_id, run_id, workflow_type, status, started_at, closed_at,
    steps, reconciled_at, reconciled_event_id, reconcile_lag, history_complete
FROM stepstore._run_summary;

CREATE VIEW stepstore._session AS
SELECT s.id, s.digest, s.active_at, s.exact_name, s.namespace, s.name AS session_id,
    CASE
        WHEN r.last_status IN ('failed', 'cancelled', 'terminated', 'timed_out') AND NOT r.open
            THEN r.last_status
        WHEN a.interrupted AND EXISTS (
            SELECT FROM stepstore._judged asked
            WHERE asked.session = s.id AND asked.counts AND asked.status = 'interrupted'
                AND NOT EXISTS (
                    SELECT FROM stepstore._attempt later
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
    coalesce(least(a.first_at, c.first_at, r.first_at), s.active_at) AS started_at,
    coalesce(greatest(a.last_at, c.last_at, r.last_at), s.active_at) AS last_active_at,
    r.runs, a.steps, a.failed_steps, c.checkpoints, c.forks,
    EXISTS (SELECT FROM stepstore._hold WHERE session = s.id) AS held
FROM stepstore._scope s,
LATERAL (
    SELECT count(*) AS steps,
        count(*) FILTER (WHERE status IN ('failed', 'timed_out')) AS failed_steps,
        bool_or(status = 'interrupted') AS interrupted,
        array_agg(DISTINCT graph) FILTER (WHERE graph IS NOT NULL) AS graphs,
        min(started_at) AS first_at, max(coalesce(ended_at, started_at)) AS last_at
    FROM stepstore._judged WHERE session = s.id AND counts AND inherited_from IS NULL
) a,
LATERAL (
    SELECT count(*) AS checkpoints, count(*) - count(DISTINCT (ns, parent_id)) AS forks,
        min(written_at) AS first_at, max(written_at) AS last_at
    FROM stepstore._checkpoint WHERE session = s.id
) c,
LATERAL (
    SELECT count(*) AS runs, coalesce(bool_or(status = 'running'), false) AS open,
        (array_agg(status ORDER BY closed_at DESC))[1] AS last_status,
        min(started_at) AS first_at, max(coalesce(closed_at, started_at)) AS last_at
    FROM stepstore._run
    WHERE id = ANY (ARRAY(SELECT run FROM stepstore._session_run WHERE session = s.id))
        AND workflow IS NOT NULL
) r
WHERE s.active_at IS NOT NULL;

CREATE VIEW stepstore.sessions AS
SELECT namespace, session_id, status, graphs, started_at, last_active_at,
    runs, steps, failed_steps, checkpoints, forks, held
FROM stepstore._session;

CREATE VIEW stepstore.node_stats AS
SELECT namespace, graph, node, count(*) AS runs,
    count(*) FILTER (WHERE status IN ('failed', 'timed_out')) AS failures,
    avg((status IN ('failed', 'timed_out'))::int)::float8 AS failure_rate,
    sum(attempt - 1) AS retries,
    avg((attempt > 1)::int)::float8 AS retry_rate,
    percentile_cont(0.5) WITHIN GROUP (ORDER BY extract(epoch FROM duration)) AS p50_seconds,
    percentile_cont(0.95) WITHIN GROUP (ORDER BY extract(epoch FROM duration)) AS p95_seconds
FROM stepstore.steps
WHERE inherited_from_run_id IS NULL AND status <> 'running' AND kind NOT IN ('cached', 'update')
GROUP BY namespace, graph, node;

-- A message is known by its id. One that first appeared without an id is known by its
-- fingerprint, since a reducer may give it an id later; equal messages from the branches of one
-- node in one superstep are separate calls.
CREATE VIEW stepstore.token_usage AS
WITH seen AS (
    SELECT a.session, a.graph, a.node, a.checkpoint_id, a.ended_at, u.*,
        row_number() OVER (PARTITION BY a.session, u.id ORDER BY a.ended_at, a.pass DESC) AS nth,
        first_value(u.id) OVER alike AS first_id,
        first_value(a.node) OVER alike AS first_node,
        first_value(coalesce(a.checkpoint_id::text, a.key)) OVER alike
            = coalesce(a.checkpoint_id::text, a.key) AS in_first_superstep
    FROM stepstore._judged a,
        jsonb_to_recordset(a.usage)
            AS u(id text, print text, model text, "in" bigint, "out" bigint, cached bigint)
    WHERE a.usage IS NOT NULL AND a.counts AND a.inherited_from IS NULL
    WINDOW alike AS (PARTITION BY a.session, u.print ORDER BY a.ended_at, a.pass DESC)
)
SELECT s.namespace, s.name AS session_id, u.graph, u.node, u.model,
    (u.ended_at AT TIME ZONE 'UTC')::date AS day, count(*) AS calls,
    sum(u."in")::bigint AS input_tokens, sum(u.cached)::bigint AS cached_input_tokens,
    sum(u."out")::bigint AS output_tokens, sum(u."in" + u."out")::bigint AS total_tokens,
    trim_scale(sum((u."in" - u.cached) * p.input_per_million + u."out" * p.output_per_million
        + u.cached * coalesce(p.cached_input_per_million, p.input_per_million)) * 0.000001) AS cost
FROM seen u
JOIN stepstore._scope s ON s.id = u.session
LEFT JOIN stepstore.model_prices p ON p.model = u.model
WHERE CASE WHEN u.id IS NOT NULL THEN u.nth = 1 AND u.first_id IS NOT NULL
    ELSE u.first_id IS NULL AND u.first_node = u.node AND u.in_first_superstep END
GROUP BY s.namespace, s.name, u.graph, u.node, u.model, day;

CREATE VIEW stepstore.storage_usage AS
SELECT s.namespace,
    coalesce((SELECT served.name FROM stepstore._run r
        JOIN stepstore._scope served ON served.id = r.session
        WHERE r.workflow = s.id ORDER BY r.started_at LIMIT 1), s.name) AS session_id,
    s.name AS scope, count(*) AS blobs, sum(b.size) AS payload_bytes,
    sum(b.stored_size) AS stored_bytes,
    coalesce(sum(b.stored_size) FILTER (WHERE b.in_s3), 0) AS s3_bytes
FROM stepstore._scope s JOIN stepstore._sized_blob b ON b.scope = s.id
GROUP BY s.id, s.namespace, s.name;

CREATE VIEW stepstore.retention_log AS
SELECT started_at, ended_at, role, action, outcome, details FROM stepstore._log;

-- A comment with no view applies to that column wherever a view has no comment of its own for it.
DO $$
DECLARE
    described record;
BEGIN
    FOR described IN
        SELECT DISTINCT ON (a.attrelid, a.attname) a.attrelid::regclass AS view, a.attname, c.comment
        FROM pg_attribute a JOIN pg_class v ON v.oid = a.attrelid JOIN (VALUES
    (NULL, 'namespace', 'The Temporal namespace.'),
    (NULL, 'session_id', 'The LangGraph thread id, or the workflow id where there is none.'),
    (NULL, 'workflow_id', 'The Temporal workflow id. Null outside Temporal.'),
    (NULL, 'run_id', 'The Temporal run id. Null outside Temporal.'),
    (NULL, 'activity_id', 'The Temporal activity id; for other kinds of step, the LangGraph task id.'),
    (NULL, 'graph', 'The graph or entrypoint; for an ordinary activity, the workflow type.'),
    (NULL, 'node', 'The node or task; for an ordinary activity, its type.'),
    (NULL, 'attempt', 'The attempt, counted from 1.'),
    (NULL, 'status', 'running, reported, completed, interrupted, failed, timed_out or cancelled.'),
    (NULL, 'started_at', 'When it started.'),
    (NULL, 'ended_at', 'When it ended. Null until then.'),
    (NULL, 'duration', 'ended_at minus started_at.'),
    (NULL, 'error', 'The type and message of its error; only the type where delta is off or redacted.'),
    (NULL, 'steps', 'How many steps it has, without those inherited through a reset.'),
    ('steps', 'kind', 'activity, workflow, cached, update or graph.'),
    ('steps', 'step', 'The LangGraph superstep. It starts again in a subgraph.'),
    ('steps', 'task_path', 'Orders the Send branches or tasks of a superstep. Empty for other nodes.'),
    ('steps', 'checkpoint_ns', 'The subgraph that it ran in. Empty for the root graph.'),
    ('steps', 'checkpoint_id', 'The checkpoint that it started from; for an update, the one that it made.'),
    ('steps', 'delta', 'A copy of the update that the node returned.'),
    ('steps', 'delta_complete', 'False where delta was cut, cleaned, redacted, turned off or dropped.'),
    ('steps', 'inherited_from_run_id', 'After a reset, the run that really executed this step.'),
    ('attempts', 'is_final', 'True for the attempt that the steps view shows.'),
    ('attempts', 'tokens', 'The tokens in what this attempt returned, repeated messages included.'),
    ('runs', 'session_id', 'The first session that the run served.'),
    ('runs', 'workflow_type', 'The Temporal workflow type.'),
    ('runs', 'status', 'running, completed, failed, cancelled, terminated, timed_out, continued_as_new, or unknown if Temporal dropped it unread.'),
    ('runs', 'closed_at', 'When it closed. Null while it runs.'),
    ('runs', 'reconciled_at', 'When its history was last read.'),
    ('runs', 'reconciled_event_id', 'The last history event that has been read.'),
    ('runs', 'reconcile_lag', 'How overdue the next reading is. Null when none is needed.'),
    ('runs', 'history_complete', 'True once the run has closed and all its history has been read.'),
    ('sessions', 'status', 'waiting at an interrupt, running, the status of its last run, or idle if it has none.'),
    ('sessions', 'graphs', 'The graphs that ran in it.'),
    ('sessions', 'last_active_at', 'Its latest step, checkpoint, or start or end of a run.'),
    ('sessions', 'runs', 'How many workflow runs served it.'),
    ('sessions', 'failed_steps', 'How many of its steps failed or timed out.'),
    ('sessions', 'checkpoints', 'How many checkpoints it has.'),
    ('sessions', 'forks', 'How often its checkpoints branch, by time travel or by two writers.'),
    ('sessions', 'held', 'True while a hold protects it from prune and erase.'),
    ('node_stats', 'runs', 'How often the node ran to an end, without cache hits.'),
    ('node_stats', 'failures', 'How many of those failed or timed out on their last attempt.'),
    ('node_stats', 'failure_rate', 'failures divided by runs.'),
    ('node_stats', 'retries', 'How many attempts came after a first.'),
    ('node_stats', 'retry_rate', 'The share of runs that took more than one attempt.'),
    ('node_stats', 'p50_seconds', 'The median duration of the last attempt.'),
    ('node_stats', 'p95_seconds', 'The 95th percentile of that duration.'),
    ('token_usage', 'model', 'The model that the message names, if any.'),
    ('token_usage', 'day', 'The day, in UTC.'),
    ('token_usage', 'calls', 'How many model responses, each counted once.'),
    ('token_usage', 'input_tokens', 'All input tokens, cached ones included.'),
    ('token_usage', 'cached_input_tokens', 'The input tokens that were read from a provider cache.'),
    ('token_usage', 'output_tokens', 'All output tokens.'),
    ('token_usage', 'total_tokens', 'input_tokens plus output_tokens.'),
    ('token_usage', 'cost', 'The cost at the prices in model_prices. Null for a model not listed there.'),
    ('storage_usage', 'scope', 'The workflow id, or for checkpoints the thread id, that owns the blobs.'),
    ('storage_usage', 'blobs', 'How many distinct payloads and values are stored.'),
    ('storage_usage', 'payload_bytes', 'Their size as handed over.'),
    ('storage_usage', 'stored_bytes', 'The size of their bodies, without rows and indexes.'),
    ('storage_usage', 's3_bytes', 'The part of stored_bytes that is in S3.'),
    ('model_prices', 'model', 'The name as token_usage has it.'),
    ('model_prices', 'input_per_million', 'The price of a million input tokens, in any one currency.'),
    ('model_prices', 'output_per_million', 'The price of a million output tokens.'),
    ('model_prices', 'cached_input_per_million', 'The price of a million cached input tokens. Null means input_per_million.'),
    ('retention_log', 'role', 'The Postgres role that acted.'),
    ('retention_log', 'action', 'gc, prune, erase, rekey, hold or release.'),
    ('retention_log', 'outcome', 'started, done, refused or failed.'),
    ('retention_log', 'details', 'What it removed. Sessions appear only as digests.')
        ) c (view, name, comment) ON c.name = a.attname AND coalesce(c.view = v.relname, true)
        WHERE a.attrelid = ANY (ARRAY[
            'stepstore.sessions', 'stepstore.runs', 'stepstore.steps', 'stepstore.attempts',
            'stepstore.node_stats', 'stepstore.token_usage', 'stepstore.storage_usage',
            'stepstore.retention_log', 'stepstore.model_prices'
        ]::regclass[])
        ORDER BY a.attrelid, a.attname, c.view NULLS LAST
    LOOP
        EXECUTE format('COMMENT ON COLUMN %s.%I IS %L',
            described.view, described.attname, described.comment);
    END LOOP;
END $$;
