-- Every view of this revision. A public one is replaced in place, which keeps its grants, its
-- comments and users' own views on it. So a new column goes at the end, with a COMMENT. A table's `*`
-- comes last too, so that replacing its view takes in the columns that the table has gained.

-- Every blob that a step, a checkpoint or a recorded call keeps alive.
CREATE OR REPLACE VIEW _pin AS
SELECT input AS blob, session FROM _attempt WHERE input IS NOT NULL
UNION ALL SELECT result, session FROM _attempt WHERE result IS NOT NULL
UNION ALL SELECT v.blob, a.session FROM _input_value v JOIN _attempt a ON a.input = v.input
UNION ALL SELECT b.blob, s.session FROM _stream_batch b JOIN _stream s ON s.id = b.stream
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
-- that is known, the latest. A condition on `joined_run` keeps the planner from reading every run to
-- find those of one session. It does not carry a list for `run` across the join.
CREATE VIEW _attempt_status AS
SELECT r.id AS joined_run, r.workflow, CASE WHEN r.workflow IS NOT NULL THEN r.id::text END AS run_id,
    CASE WHEN a.pass = r.passes AND a.status IN ('completed', 'interrupted')
        THEN 'reported' ELSE a.status END AS shown_status,
    NOT a.rejected AND ((a.kind = 'activity' AND a.pass < r.passes) OR NOT EXISTS (
        SELECT FROM _attempt other
        WHERE other.run = a.run AND other.key = a.key AND NOT other.rejected
            AND (other.attempt > a.attempt OR (other.kind = 'activity' AND other.pass < r.passes))
        OFFSET 0  -- Keeps this a probe by key, for the few rows that need one.
    )) AS is_final, a.*
FROM _attempt a JOIN _run r ON r.id = a.run
WHERE a.kind NOT IN ('input', 'resume', 'carried');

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

-- Each model call with its cost. The user's price for its tier comes first, then that for its model.
CREATE VIEW _priced_call AS
SELECT CASE
    WHEN p.model IS NOT NULL THEN (
        (c.input_tokens - coalesce(c.cache_read_tokens, 0) - coalesce(c.cache_write_tokens, 0))
            * p.input_per_million
        + coalesce(c.cache_read_tokens, 0) * coalesce(p.cached_input_per_million, p.input_per_million)
        + (coalesce(c.cache_write_tokens, 0) - coalesce(c.cache_write_1h_tokens, 0))
            * coalesce(p.cache_write_per_million, p.input_per_million)
        + coalesce(c.cache_write_1h_tokens, 0)
            * coalesce(p.cache_write_1h_per_million, p.cache_write_per_million, p.input_per_million)
        + c.output_tokens * p.output_per_million) * 0.000001
    WHEN NOT EXISTS (SELECT FROM _price_currency WHERE code IS DISTINCT FROM 'USD') THEN c.list_cost
    END AS cost,
    -- A worker that died never said how its attempt ended, but the step has ended since.
    coalesce(c.failed, false) OR EXISTS (
        SELECT FROM _attempt_status a
        WHERE a.run = c.run AND a.key >= c.key AND a.key < c.key || ' ' AND CASE
            WHEN a.attempt = c.attempt
                THEN NOT a.is_final OR a.status IN ('failed', 'timed_out', 'cancelled')
            WHEN c.attempt IS NULL THEN c.failed IS NULL AND a.ended_at > c.called_at
            ELSE c.failed IS NULL AND a.attempt > c.attempt END
    ) AS lost, c.*
FROM _model_call c
LEFT JOIN model_prices tiered ON tiered.model = c.model || '@' || c.service_tier
LEFT JOIN model_prices p ON p.model = coalesce(tiered.model, c.model);

-- Which attempt made which call. Outside an activity, it is the task's first row to end after it.
-- The keys are compared in two ways, so that either side can find the other by an index.
CREATE VIEW _attempt_call AS
SELECT a.run, a.key, a.attempt, c.mark, c.nonce, c.input_tokens, c.output_tokens, c.cost
FROM _attempt a JOIN _priced_call c ON (c.session, c.run) = (a.session, a.run)
    AND c.key = CASE WHEN a.kind = 'activity' THEN a.key ELSE split_part(a.key, chr(31), 1) END
    AND a.key >= c.key AND a.key < c.key || ' '
WHERE coalesce(a.attempt = c.attempt, a.ended_at >= c.called_at AND NOT EXISTS (
    SELECT FROM _attempt earlier
    WHERE earlier.run = c.run AND earlier.key >= c.key AND earlier.key < c.key || ' '
        AND earlier.ended_at >= c.called_at AND earlier.ended_at < a.ended_at));

CREATE OR REPLACE VIEW attempts AS
SELECT s.namespace, s.name AS session_id, w.name AS workflow_id,
    a.run_id,
    split_part(a.key, chr(31), 1) COLLATE "default" AS activity_id,
    a.graph, a.node, a.attempt, a.is_final, a.shown_status AS status,
    a.started_at, a.ended_at, a.ended_at - a.started_at AS duration, a.error,
    coalesce(
        (SELECT sum((u ->> 'in')::bigint + (u ->> 'out')::bigint) FROM jsonb_array_elements(a.usage) u),
        (SELECT sum(input_tokens + output_tokens) FROM _attempt_call c
            WHERE (c.run, c.key, c.attempt) = (a.run, a.key, a.attempt))
    )::bigint AS tokens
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
    r.due_at IS NULL AND r.status <> 'unknown' AS history_complete, r.only_loaded, r.error
FROM _run r
JOIN _scope w ON w.id = r.workflow
JOIN _scope s ON s.id = r.session;

CREATE OR REPLACE VIEW runs AS
SELECT namespace, session_id, workflow_id, run_id, workflow_type, status, started_at, closed_at,
    steps, reconciled_at, reconciled_event_id, reconcile_lag, history_complete, error
FROM _run_summary WHERE NOT only_loaded;
COMMENT ON COLUMN runs.error IS 'Why it failed or, while it runs, why its workflow task is failing. Only the type where delta is off or redacted.';

-- The interrupted steps that no later step has answered.
CREATE VIEW _open_question AS
SELECT session, run, key, attempt, started_at FROM _attempt_status asked
WHERE is_final AND status = 'interrupted' AND NOT EXISTS (
    SELECT FROM _attempt later
    WHERE later.session = asked.session AND later.started_at > asked.started_at
        AND later.kind <> 'carried' AND (later.kind <> 'update' OR later.node = asked.node)
        AND (later.checkpoint_id IS DISTINCT FROM asked.checkpoint_id
            OR (later.node, later.path) IS NOT DISTINCT FROM (asked.node, asked.path))
);

-- Every session that _session_summary can call waiting, and a few more, found by indexes alone.
CREATE VIEW _may_be_waiting AS
SELECT session FROM _thread WHERE status = 'waiting'
UNION ALL SELECT session FROM _attempt WHERE status = 'interrupted' AND run = ANY (ARRAY(
    SELECT id FROM _run WHERE due_at IS NOT NULL UNION ALL SELECT id FROM _run WHERE left_question));

CREATE VIEW _session_summary AS
SELECT s.id, s.digest, own.active_at, own.loaded_at, s.exact_name, s.namespace, s.name AS session_id,
    CASE
        -- A graph outside Temporal renews its status each minute, unless it was killed.
        WHEN t.status = 'running' AND graph.is_latest AND t.changed_at < now() - interval '5 minutes'
            THEN 'unknown'
        WHEN t.status <> 'idle' AND graph.is_latest THEN t.status
        WHEN r.last_status IN ('failed', 'cancelled', 'terminated', 'timed_out') AND NOT r.open
            THEN r.last_status
        -- A workflow that resumes writes no status until its first node has ended.
        WHEN t.status = 'waiting' AND NOT (r.open AND coalesce(a.running, false)) THEN 'waiting'
        -- Without one of our savers, only the steps can tell.
        WHEN a.interrupted AND EXISTS (
            SELECT FROM _open_question asked JOIN _run asker ON asker.id = asked.run
            WHERE asked.session = s.id AND (asker.due_at IS NOT NULL OR asker.left_question)
                AND (t.session IS NULL OR (asked.started_at > t.changed_at
                    AND NOT EXISTS (SELECT FROM _fence WHERE run = asked.run)))
        ) THEN 'waiting'
        WHEN r.open THEN 'running'
        ELSE coalesce(r.last_status, 'idle')
    END AS status,
    CASE WHEN t.status <> 'idle' AND graph.is_latest THEN t.error ELSE r.last_error END AS error,
    coalesce(t.next_nodes, '{}') AS next_nodes,
    coalesce(a.graphs, '{}') AS graphs,
    coalesce(least(a.first_at, c.first_at, r.first_at), own.active_at) AS started_at,
    coalesce(greatest(a.last_at, c.last_at, r.last_at), own.active_at) AS last_active_at,
    r.runs, a.steps, a.failed_steps, c.checkpoints, c.forks,
    EXISTS (SELECT FROM _hold WHERE session = s.id) AS held, own.labels
FROM _session own JOIN _scope s ON s.id = own.id LEFT JOIN _thread t ON t.session = own.id,
LATERAL (SELECT ARRAY(SELECT run FROM _session_run WHERE session = s.id) AS runs OFFSET 0) served,
LATERAL (
    SELECT count(*) AS steps,
        count(*) FILTER (WHERE status IN ('failed', 'timed_out')) AS failed_steps,
        bool_or(status = 'interrupted') AS interrupted, bool_or(status = 'running') AS running,
        array_agg(DISTINCT graph) FILTER (WHERE graph IS NOT NULL) AS graphs,
        min(started_at) AS first_at, max(coalesce(ended_at, started_at)) AS last_at
    FROM _attempt_status
    WHERE session = s.id AND joined_run = ANY (served.runs) AND is_final AND inherited_from IS NULL
) a,
LATERAL (
    SELECT count(*) AS checkpoints, count(*) - count(DISTINCT (ns, parent_id)) AS forks,
        min(written_at) AS first_at, max(written_at) AS last_at
    FROM _checkpoint WHERE session = s.id
) c,
LATERAL (
    SELECT count(*) AS runs, coalesce(bool_or(status = 'running'), false) AS open,
        (array_agg(status ORDER BY closed_at DESC))[1] AS last_status,
        (array_agg(error ORDER BY closed_at DESC, error))[1] AS last_error, max(started_at) AS newest_at,
        min(started_at) AS first_at, max(coalesce(closed_at, started_at)) AS last_at
    FROM _run WHERE id = ANY (served.runs) AND workflow IS NOT NULL
) r,
LATERAL (
    -- The thread was last used outside Temporal.
    SELECT NOT r.open AND (r.runs = 0 OR (t.run IS NULL AND t.changed_at > r.newest_at)) AS is_latest
) graph;

-- Each half has its statuses as constants. So for status = 'waiting' the planner drops the second,
-- and only the sessions that may be waiting are summed up.
CREATE OR REPLACE VIEW sessions AS
SELECT namespace, session_id, listed AS status, graphs, started_at, last_active_at,
    runs, steps, failed_steps, checkpoints, forks, held, labels, error
FROM (
    SELECT 'waiting' AS listed, * FROM _session_summary
    WHERE status = 'waiting' AND id IN (SELECT session FROM _may_be_waiting)
    UNION ALL
    SELECT * FROM (
        SELECT text 'running' UNION ALL SELECT text 'completed' UNION ALL SELECT text 'failed'
        UNION ALL SELECT text 'cancelled' UNION ALL SELECT text 'terminated'
        UNION ALL SELECT text 'timed_out' UNION ALL SELECT text 'continued_as_new'
        UNION ALL SELECT text 'unknown' UNION ALL SELECT text 'idle'
    ) other (listed) JOIN _session_summary ON status = listed
) halves;
COMMENT ON COLUMN sessions.status IS 'waiting at an interrupt or a breakpoint, running, how its last run or graph ended, or else idle.';
COMMENT ON COLUMN sessions.error IS 'Why its last run or graph failed, or why its workflow task is failing.';
COMMENT ON COLUMN sessions.labels IS 'Says whose it is, such as by user_id and tenant_id. Every value is text.';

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

CREATE VIEW model_calls AS
SELECT s.namespace, s.name AS session_id, w.name AS workflow_id,
    CASE WHEN r.id IS NULL OR r.workflow IS NOT NULL THEN c.run::text END AS run_id,
    split_part(c.key, chr(31), 1) COLLATE "default" AS activity_id,
    coalesce(c.attempt, (SELECT min(attempt) FROM _attempt_call made
        WHERE (made.mark, made.nonce) = (c.mark, c.nonce))) AS attempt,
    c.graph, c.node, c.called_at, c.provider, c.model, c.service_tier, c.input_tokens,
    coalesce(c.cache_read_tokens, 0) AS cached_input_tokens,
    coalesce(c.cache_write_tokens, 0) AS cache_write_tokens, c.output_tokens,
    coalesce(c.output_reasoning_tokens, 0) AS reasoning_tokens,
    c.input_tokens + c.output_tokens AS total_tokens, trim_scale(c.cost) AS cost, c.lost, own.labels
FROM _priced_call c
LEFT JOIN _session own ON own.id = c.session
JOIN _scope s ON s.id = c.session
LEFT JOIN _run r ON r.id = c.run
LEFT JOIN _scope w ON w.id = r.workflow;
COMMENT ON COLUMN model_calls.namespace IS 'The Temporal namespace.';
COMMENT ON COLUMN model_calls.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';
COMMENT ON COLUMN model_calls.workflow_id IS 'The Temporal workflow id. Null outside Temporal.';
COMMENT ON COLUMN model_calls.run_id IS 'The Temporal run id. Null outside Temporal.';
COMMENT ON COLUMN model_calls.activity_id IS 'That of its step in the steps view.';
COMMENT ON COLUMN model_calls.attempt IS 'The attempt that made it, counted from 1.';
COMMENT ON COLUMN model_calls.graph IS 'The graph or entrypoint; for an ordinary activity, the workflow type.';
COMMENT ON COLUMN model_calls.node IS 'The node or task; for an ordinary activity, its type.';
COMMENT ON COLUMN model_calls.called_at IS 'When the provider answered.';
COMMENT ON COLUMN model_calls.provider IS 'Who bills it, if that is known.';
COMMENT ON COLUMN model_calls.model IS 'The model that answered, if it is named.';
COMMENT ON COLUMN model_calls.service_tier IS 'Such as flex or priority. Null for the standard one.';
COMMENT ON COLUMN model_calls.input_tokens IS 'All input tokens, cache reads and writes included. Null if the provider did not say.';
COMMENT ON COLUMN model_calls.cached_input_tokens IS 'The input tokens that were read from a provider cache.';
COMMENT ON COLUMN model_calls.cache_write_tokens IS 'The input tokens that were written to a provider cache.';
COMMENT ON COLUMN model_calls.output_tokens IS 'All output tokens, reasoning included. Null if the provider did not say.';
COMMENT ON COLUMN model_calls.reasoning_tokens IS 'The output tokens that were spent on reasoning.';
COMMENT ON COLUMN model_calls.total_tokens IS 'input_tokens plus output_tokens.';
COMMENT ON COLUMN model_calls.cost IS 'At the price in model_prices, or else the list price. Null where none is known.';
COMMENT ON COLUMN model_calls.labels IS 'The labels of its session.';
COMMENT ON COLUMN model_calls.lost IS 'True if its attempt failed, timed out, was cancelled or was not accepted.';

CREATE OR REPLACE VIEW token_usage AS
SELECT coalesce(s.namespace, c.namespace) AS namespace, s.name AS session_id, c.graph, c.node, c.model,
    CAST(timezone('UTC', c.called_at) AS date) AS day, sum(coalesce(c.calls, 1))::bigint AS calls,
    coalesce(sum(c.input_tokens), 0)::bigint AS input_tokens,
    coalesce(sum(c.cache_read_tokens), 0)::bigint AS cached_input_tokens,
    coalesce(sum(c.output_tokens), 0)::bigint AS output_tokens,
    coalesce(sum(c.input_tokens + c.output_tokens), 0)::bigint AS total_tokens,
    trim_scale(sum(c.cost)) AS cost, c.service_tier,
    coalesce(sum(c.cache_write_tokens), 0)::bigint AS cache_write_tokens,
    coalesce(sum(c.output_reasoning_tokens), 0)::bigint AS reasoning_tokens,
    coalesce(sum(coalesce(c.calls, 1)) FILTER (WHERE c.cost IS NULL), 0)::bigint AS unpriced_calls,
    coalesce(sum(coalesce(c.calls, 1)) FILTER (WHERE c.lost), 0)::bigint AS lost_calls,
    own.labels
FROM _priced_call c
LEFT JOIN _session own ON own.id = c.session
LEFT JOIN _scope s ON s.id = c.session
GROUP BY 1, s.name, c.graph, c.node, c.model, day, c.service_tier, own.labels;
COMMENT ON COLUMN token_usage.labels IS 'The labels of its session.';
COMMENT ON COLUMN token_usage.session_id IS 'The LangGraph thread id, or the workflow id where there is none. Null in the totals of removed sessions.';
COMMENT ON COLUMN token_usage.model IS 'The model that answered, if it is named.';
COMMENT ON COLUMN token_usage.calls IS 'How many model calls, lost ones included.';
COMMENT ON COLUMN token_usage.input_tokens IS 'All input tokens, cache reads and writes included.';
COMMENT ON COLUMN token_usage.output_tokens IS 'All output tokens, reasoning included.';
COMMENT ON COLUMN token_usage.cost IS 'The cost of the calls that have a price. Null if none has.';
COMMENT ON COLUMN token_usage.service_tier IS 'Such as flex or priority. Null for the standard one.';
COMMENT ON COLUMN token_usage.cache_write_tokens IS 'The input tokens that were written to a provider cache.';
COMMENT ON COLUMN token_usage.reasoning_tokens IS 'The output tokens that were spent on reasoning.';
COMMENT ON COLUMN token_usage.unpriced_calls IS 'How many of the calls have no price, and so are not in cost.';
COMMENT ON COLUMN token_usage.lost_calls IS 'How many of the calls were made by attempts that were lost.';
COMMENT ON COLUMN attempts.tokens IS 'The input and output tokens of its model calls.';
COMMENT ON COLUMN model_prices.model IS 'The name as token_usage has it, perhaps followed by @ and a service tier.';
COMMENT ON COLUMN model_prices.input_per_million IS 'The price of a million input tokens.';
COMMENT ON COLUMN model_prices.cache_write_per_million IS 'The price of a million tokens written to a cache. Null means input_per_million.';
COMMENT ON COLUMN model_prices.cache_write_1h_per_million IS 'The same for a cache that lasts an hour. Null means cache_write_per_million.';

-- A workflow's blobs count for the first session that it served. Written from the session's side, so
-- that a condition on `session_id` or `scope` reads only those blobs.
CREATE OR REPLACE VIEW storage_usage AS
SELECT owned.namespace, owned.session_id, owned.scope, b.blobs, b.payload_bytes, b.stored_bytes, b.s3_bytes,
    own.labels
FROM (
    SELECT w.id, w.namespace, served.name AS session_id, w.name AS scope, served.id AS session
    FROM _scope served JOIN _run r ON r.session = served.id JOIN _scope w ON w.id = r.workflow
    WHERE r.id = (SELECT id FROM _run WHERE workflow = r.workflow ORDER BY started_at, id LIMIT 1)
    UNION ALL
    SELECT id, namespace, name, name, id FROM _scope s
    WHERE NOT EXISTS (SELECT FROM _run WHERE workflow = s.id)
) owned LEFT JOIN _session own ON own.id = owned.session, LATERAL (
    SELECT count(*) AS blobs, sum(size) AS payload_bytes, sum(stored_size) AS stored_bytes,
        coalesce(sum(stored_size) FILTER (WHERE in_s3), 0) AS s3_bytes
    FROM _sized_blob WHERE scope = owned.id
) b
WHERE b.blobs > 0;
COMMENT ON COLUMN storage_usage.labels IS 'The labels of its session.';

-- The rows that list messages: final steps, and what graphs were given.
CREATE VIEW _message_row AS
SELECT session, joined_run AS run, key, attempt, kind, graph, node, step, path, checkpoint_ns,
    checkpoint_id, started_at, ended_at, delta, messages, message_copies, true AS is_step
FROM _attempt_status WHERE messages IS NOT NULL AND is_final AND inherited_from IS NULL
UNION ALL
SELECT session, run, key, attempt, kind, graph, node, step, path, checkpoint_ns, checkpoint_id,
    started_at, ended_at, delta, messages, message_copies, false
FROM _attempt WHERE messages IS NOT NULL AND kind IN ('input', 'carried');

-- Writers leave out what they know to be old, but they run side by side and see only their own
-- input. So this drops three more kinds of repeat, and works on one session at a time.
CREATE VIEW _message AS
SELECT own.id AS session, m.* FROM _session own, LATERAL (
    WITH called AS (
        -- An entrypoint returns after its tasks, and shares their superstep.
        SELECT *, coalesce(is_step AND path IS NULL AND node = max(graph) FILTER (
            WHERE path IS NOT NULL AND node <> graph) OVER (PARTITION BY run, checkpoint_id), false
        ) AS is_caller
        FROM _message_row WHERE session = own.id
            AND run = ANY (ARRAY(SELECT DISTINCT run FROM _attempt WHERE session = own.id))
    ), placed AS (
        -- Parallel tasks keep the order in which the state gets their writes.
        SELECT *, row_number() OVER superstep AS turn, max(ended_at) OVER superstep AS placed_at
        FROM called
        WINDOW superstep AS (
            PARTITION BY run, coalesce(checkpoint_id::text, key)
            ORDER BY is_caller, path NULLS FIRST, is_step AND kind <> 'update',
                node COLLATE "C", started_at, key)
    ), listed AS (
        SELECT run, key, attempt, is_step, graph, node, step, checkpoint_ns, started_at, ended_at,
            dense_rank() OVER (ORDER BY placed_at, checkpoint_id, turn, run, key) AS source, n,
            2 * coalesce(cardinality(string_to_array(checkpoint_ns, '|')), 0) - is_caller::int
                AS depth,
            entry, entry ->> 'p' COLLATE "C" AS print, entry ->> 'i' COLLATE "C" AS id,
            copy, _message_of(whole, copy) AS message
        FROM (SELECT *, delta #> '{}' AS whole FROM placed OFFSET 0) p,
            _entries_of(messages, message_copies)
    ), judged AS (
        SELECT *,
            -- It was seen in a state, but another writer had it on record by then.
            coalesce((entry ->> 'k')::int < count(*) OVER earlier, false)
            -- A subgraph's node or an entrypoint passes on what the steps inside it returned.
            OR coalesce(is_step AND last_value(depth) OVER earlier > depth
                AND coalesce(last_value(id) OVER earlier = id, true), false) AS is_repeat
        FROM listed
        WINDOW earlier AS (
            PARTITION BY print ORDER BY source GROUPS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ), versions AS (
        -- A message with a known id keeps its place, and shows its last version.
        SELECT run, key, is_step, graph, node, step, checkpoint_ns, started_at, ended_at, source, n,
            row_number() OVER same AS version, print <> last_value(print) OVER same AS edited,
            last_value(entry) OVER same AS entry, last_value(copy) OVER same AS copy,
            last_value(message) OVER same AS message, last_value(run) OVER same AS value_run,
            last_value(key) OVER same AS value_key, last_value(attempt) OVER same AS value_attempt
        FROM judged WHERE NOT is_repeat
        WINDOW same AS (
            PARTITION BY coalesce(id, source || '.' || n) ORDER BY source, n
            ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    )
    SELECT row_number() OVER (ORDER BY source, n) AS position, * FROM versions WHERE version = 1
) m;

CREATE VIEW messages AS
SELECT s.namespace, s.name AS session_id, m.position, m.entry ->> 'r' AS role,
    _text_of(m.message, m.copy, '') AS text,
    m.message IS NOT NULL AND m.copy -> 'x' IS DISTINCT FROM 'true' AS text_complete,
    CASE WHEN m.copy -> 'f' ? 'id' THEN m.copy #>> '{f,id}' ELSE m.message ->> 'id' END
        AS message_id,
    CASE WHEN m.copy -> 'f' ? 'name' THEN m.copy #>> '{f,name}' ELSE m.message ->> 'name' END
        AS name,
    CASE WHEN m.copy -> 'f' ? 'tool_call_id' THEN m.copy #>> '{f,tool_call_id}'
        ELSE m.message ->> 'tool_call_id' END AS tool_call_id,
    m.edited, m.ended_at AS created_at,
    (SELECT id::text FROM _run WHERE id = m.run AND workflow IS NOT NULL) AS run_id,
    CASE WHEN m.is_step THEN split_part(m.key, chr(31), 1) END COLLATE "default" AS activity_id,
    m.graph, m.node, CASE WHEN m.is_step THEN m.step END AS step,
    coalesce(m.checkpoint_ns, '') AS checkpoint_ns
FROM _scope s, LATERAL (SELECT * FROM _message WHERE session = s.id OFFSET 0) m;

-- Models reuse the ids of calls, so a call's result is the next message with its id.
CREATE VIEW tool_calls AS
SELECT s.namespace, s.name AS session_id, c.position, c.id AS tool_call_id, c.name,
    _parsed(c.arguments) AS arguments,
    CASE WHEN c.result_position IS NULL THEN 'pending' WHEN c.failed THEN 'error' ELSE 'success' END
        AS status,
    c.result_position, c.ended_at AS called_at,
    CASE WHEN c.result_position IS NOT NULL THEN coalesce(c.duration, (
        -- Under the other agent plugins, a tool's step bears its name but returns no message.
        SELECT a.ended_at - a.started_at FROM _attempt_status a
        WHERE a.run = c.run AND a.node = c.name AND a.step IS NULL AND a.kind = 'activity'
            AND a.is_final AND a.started_at > c.started_at
        ORDER BY length(a.key), a.key OFFSET c.nth - 1 LIMIT 1
    )) END AS duration, c.graph, c.node
FROM _scope s, LATERAL (
    SELECT m.position, m.run, m.started_at, m.ended_at, m.graph, m.node, e.*,
        row_number() OVER (PARTITION BY m.run, m.key, e.name ORDER BY m.position, e.number) AS nth,
        lead(CASE WHEN e.number IS NULL THEN m.position END) OVER same AS result_position,
        lead(m.entry ? 'e') OVER same AS failed,
        lead(CASE WHEN m.is_step THEN m.ended_at - m.started_at END) OVER same AS duration
    FROM _message m, LATERAL (
        SELECT m.entry -> 'c' ->> number AS digest, *
        FROM _calls_of(m.message, m.copy, jsonb_array_length(m.entry -> 'c'))
        UNION ALL SELECT m.entry ->> 'o', NULL, NULL, NULL, NULL WHERE m.entry ? 'o'
    ) e
    WHERE m.session = s.id
    WINDOW same AS (PARTITION BY e.digest COLLATE "C" ORDER BY m.position, e.number)
) c
WHERE c.number IS NOT NULL;

CREATE VIEW inputs AS
SELECT s.namespace, s.name AS session_id, a.kind, a.delta AS value,
    a.delta_complete AS value_complete, a.started_at AS created_at,
    CASE WHEN r.workflow IS NOT NULL THEN a.run::text END AS run_id,
    a.checkpoint_id::text AS checkpoint_id
FROM _attempt a JOIN _scope s ON s.id = a.session JOIN _run r ON r.id = a.run
WHERE a.kind IN ('input', 'resume')
    AND (a.delta IS NOT NULL OR a.input IS NOT NULL OR a.result IS NOT NULL);

COMMENT ON COLUMN messages.namespace IS 'The Temporal namespace.';
COMMENT ON COLUMN messages.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';
COMMENT ON COLUMN messages.position IS 'Its place in the session, from 1.';
COMMENT ON COLUMN messages.role IS 'system, user, assistant or tool.';
COMMENT ON COLUMN messages.text IS 'A copy of its text. Null where delta is off.';
COMMENT ON COLUMN messages.text_complete IS 'False where text was cut, cleaned, redacted or turned off.';
COMMENT ON COLUMN messages.message_id IS 'Its own id, if it had one.';
COMMENT ON COLUMN messages.name IS 'The tool or agent that it names as its author.';
COMMENT ON COLUMN messages.tool_call_id IS 'The call that it answers.';
COMMENT ON COLUMN messages.edited IS 'True if it came again with its id and other content, which is shown.';
COMMENT ON COLUMN messages.created_at IS 'When its step ended, or when the graph was given it.';
COMMENT ON COLUMN messages.run_id IS 'The Temporal run id. Null outside Temporal.';
COMMENT ON COLUMN messages.activity_id IS 'With run_id, the step that added it. Null for an input.';
COMMENT ON COLUMN messages.graph IS 'The graph or entrypoint.';
COMMENT ON COLUMN messages.node IS 'The node or task that added it. Null for an input.';
COMMENT ON COLUMN messages.step IS 'The LangGraph superstep. Null for an input.';
COMMENT ON COLUMN messages.checkpoint_ns IS 'The subgraph that it first appeared in. Empty for the root graph.';

COMMENT ON COLUMN tool_calls.namespace IS 'The Temporal namespace.';
COMMENT ON COLUMN tool_calls.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';
COMMENT ON COLUMN tool_calls.position IS 'The position of the message that made the call.';
COMMENT ON COLUMN tool_calls.tool_call_id IS 'The id that the model gave it.';
COMMENT ON COLUMN tool_calls.name IS 'The tool.';
COMMENT ON COLUMN tool_calls.arguments IS 'A copy of its arguments. A string if they are not valid JSON.';
COMMENT ON COLUMN tool_calls.status IS 'success, error, or pending while no message answers it.';
COMMENT ON COLUMN tool_calls.result_position IS 'The position of the message that answers it.';
COMMENT ON COLUMN tool_calls.called_at IS 'The time of the message that made the call.';
COMMENT ON COLUMN tool_calls.duration IS 'The duration of the step that returned its result.';
COMMENT ON COLUMN tool_calls.graph IS 'The graph or entrypoint.';
COMMENT ON COLUMN tool_calls.node IS 'The node or task that made the call.';

COMMENT ON COLUMN inputs.namespace IS 'The Temporal namespace.';
COMMENT ON COLUMN inputs.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';
COMMENT ON COLUMN inputs.kind IS 'input or resume.';
COMMENT ON COLUMN inputs.value IS 'A copy of the value, like a delta.';
COMMENT ON COLUMN inputs.value_complete IS 'False where value was cut, cleaned, redacted or turned off.';
COMMENT ON COLUMN inputs.created_at IS 'When the graph was given it.';
COMMENT ON COLUMN inputs.run_id IS 'The Temporal run id. Null outside Temporal.';
COMMENT ON COLUMN inputs.checkpoint_id IS 'The checkpoint that it made or resumed.';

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
