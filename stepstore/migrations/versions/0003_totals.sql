-- The rows that totals are made of. The public views sum all of them, and `store.history` sums
-- those of some sessions or of a time range.

-- Each time that a node ran to an end.
CREATE VIEW _node_run AS
SELECT session, graph, agent, node, started_at, attempt - 1 AS retries,
    extract(epoch FROM ended_at - started_at) AS seconds,
    CAST(status IN ('failed', 'timed_out') AND NOT EXISTS (
        SELECT FROM _passed_on_failure WHERE (run, key, attempt) = (a.run, a.key, a.attempt) OFFSET 0
    ) AS int) AS failures
FROM _attempt_status a
WHERE is_final AND inherited_from IS NULL AND status <> 'running' AND kind NOT IN ('cached', 'update');

CREATE OR REPLACE VIEW node_stats AS
SELECT s.namespace, graph, node, count(*) AS runs, sum(failures) AS failures,
    avg(failures)::float8 AS failure_rate, sum(retries) AS retries,
    avg(least(retries, 1))::float8 AS retry_rate,
    percentile_cont(0.5) WITHIN GROUP (ORDER BY seconds) AS p50_seconds,
    percentile_cont(0.95) WITHIN GROUP (ORDER BY seconds) AS p95_seconds, agent
FROM _node_run JOIN _scope s ON s.id = session
GROUP BY s.namespace, graph, agent, node;
COMMENT ON COLUMN node_stats.failures IS 'How many of those failed or timed out on their last attempt, other than because a step within them did.';
COMMENT ON COLUMN node_stats.agent IS 'The subgraph or subagent that has the node. Null for the root graph.';

-- Each model call, or a day's total from removed sessions, with figures that can be summed.
CREATE VIEW _call_figures AS
SELECT coalesce(s.namespace, c.namespace) AS namespace, c.session, s.name AS session_id, c.graph,
    c.agent, c.node, c.provider, c.model, c.service_tier, c.called_at,
    CAST(timezone('UTC', c.called_at) AS date) AS day, coalesce(c.calls, 1) AS calls,
    coalesce(c.input_tokens, 0) AS input_tokens,
    coalesce(c.cache_read_tokens, 0) AS cached_input_tokens,
    coalesce(c.cache_write_tokens, 0) AS cache_write_tokens,
    coalesce(c.output_tokens, 0) AS output_tokens,
    coalesce(c.output_reasoning_tokens, 0) AS reasoning_tokens,
    coalesce(c.input_tokens + c.output_tokens, 0) AS total_tokens, c.cost,
    CASE WHEN c.cost IS NULL THEN coalesce(c.calls, 1) ELSE 0 END AS unpriced_calls,
    CASE WHEN c.lost THEN coalesce(c.calls, 1) ELSE 0 END AS lost_calls
FROM _priced_call c LEFT JOIN _scope s ON s.id = c.session;

CREATE OR REPLACE VIEW token_usage AS
SELECT c.namespace, session_id, graph, node, model, day, sum(calls)::bigint AS calls,
    sum(input_tokens)::bigint AS input_tokens, sum(cached_input_tokens)::bigint AS cached_input_tokens,
    sum(output_tokens)::bigint AS output_tokens, sum(total_tokens)::bigint AS total_tokens,
    trim_scale(sum(cost)) AS cost, service_tier, sum(cache_write_tokens)::bigint AS cache_write_tokens,
    sum(reasoning_tokens)::bigint AS reasoning_tokens, sum(unpriced_calls)::bigint AS unpriced_calls,
    sum(lost_calls)::bigint AS lost_calls, own.labels, agent
FROM _call_figures c LEFT JOIN _session own ON own.id = c.session
GROUP BY c.namespace, session_id, graph, agent, node, model, day, service_tier, own.labels;
COMMENT ON COLUMN token_usage.agent IS 'The subgraph or subagent that made the calls. Null for the root graph.';

-- Which attempt made which call. Outside an activity, it is the task's first row to end after it.
-- The keys are compared in two ways, so that either side can find the other by an index.
CREATE OR REPLACE VIEW _attempt_call AS
SELECT a.run, a.key, a.attempt, c.mark, c.nonce, c.input_tokens, c.output_tokens, c.cost, a.session,
    a.checkpoint_ns
FROM _attempt a JOIN _priced_call c ON (c.session, c.run) = (a.session, a.run)
    AND c.key = CASE WHEN a.kind = 'activity' THEN a.key ELSE split_part(a.key, chr(31), 1) END
    AND a.key >= c.key AND a.key < c.key || ' '
WHERE coalesce(a.attempt = c.attempt, a.ended_at >= c.called_at AND NOT EXISTS (
    SELECT FROM _attempt earlier
    WHERE earlier.run = c.run AND earlier.key >= c.key AND earlier.key < c.key || ' '
        AND earlier.ended_at >= c.called_at AND earlier.ended_at < a.ended_at));

-- The session that each scope's blobs count for. A workflow's count for the first that it served.
-- Written from the session's side, so that a condition on either reads only those scopes.
CREATE VIEW _scope_owner AS
SELECT w.id, w.namespace, served.name AS session_id, w.name AS scope, served.id AS session
FROM _scope served JOIN _run r ON r.session = served.id JOIN _scope w ON w.id = r.workflow
WHERE r.id = (SELECT id FROM _run WHERE workflow = r.workflow ORDER BY started_at, id LIMIT 1)
UNION ALL
SELECT id, namespace, name, name, id FROM _scope s
WHERE NOT EXISTS (SELECT FROM _run WHERE workflow = s.id);

CREATE OR REPLACE VIEW storage_usage AS
SELECT owned.namespace, owned.session_id, owned.scope, b.blobs, b.payload_bytes, b.stored_bytes, b.s3_bytes,
    own.labels
FROM _scope_owner owned LEFT JOIN _session own ON own.id = owned.session, LATERAL (
    SELECT count(*) AS blobs, sum(size) AS payload_bytes, sum(stored_size) AS stored_bytes,
        coalesce(sum(stored_size) FILTER (WHERE in_s3), 0) AS s3_bytes
    FROM _sized_blob WHERE scope = owned.id
) b
WHERE b.blobs > 0;

-- Every session with a tool call whose status is `error`, and a few more, found by indexes alone.
CREATE INDEX ON _tool_call (run, key, attempt) WHERE failed;
CREATE VIEW _may_have_failed_tool_call AS
SELECT a.session FROM _tool_call t JOIN _attempt a USING (run, key, attempt) WHERE t.failed;

COMMENT ON COLUMN sessions.failed_steps IS 'How many of its steps failed or timed out, other than because a step within them did.';
