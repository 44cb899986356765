-- database/tables.py says what each table and column is for.

-- A worker of revision 0002 would start a run without waiting for its turn.
UPDATE _compatibility SET oldest_revision = '0003';

CREATE TABLE _graph_run (
    id uuid PRIMARY KEY,
    version uuid NOT NULL,
    workflow_run uuid,
    input uuid REFERENCES _blob,
    output uuid REFERENCES _blob,
    session bigint NOT NULL REFERENCES _session ON UPDATE CASCADE ON DELETE CASCADE,
    position bigint GENERATED ALWAYS AS IDENTITY,
    created_at timestamptz NOT NULL DEFAULT now(),
    started_at timestamptz,
    ended_at timestamptz,
    stop_at timestamptz,
    check_at timestamptz,
    advanced_at timestamptz,
    keep interval NOT NULL,
    losses integer NOT NULL DEFAULT 0,
    has_turn boolean NOT NULL,
    is_asking boolean NOT NULL DEFAULT false,
    is_cleared boolean NOT NULL DEFAULT false,
    name text NOT NULL,
    graph text NOT NULL,
    method text NOT NULL,
    status text NOT NULL DEFAULT 'queued',
    stop text,
    own_ns text,
    workflow_id text NOT NULL,
    task_queue text,
    checkpoint_id text,
    error text,
    streamed jsonb NOT NULL,
    request bytea,
    state bytea
);
CREATE UNIQUE INDEX ON _graph_run (session, name);
CREATE INDEX ON _graph_run (session, position);
CREATE INDEX ON _graph_run (session, position) WHERE ended_at IS NULL;
CREATE UNIQUE INDEX ON _graph_run (session) WHERE has_turn AND own_ns IS NULL;
CREATE INDEX ON _graph_run (check_at) WHERE check_at IS NOT NULL;
CREATE INDEX ON _graph_run (input) WHERE input IS NOT NULL;
CREATE INDEX ON _graph_run (output) WHERE output IS NOT NULL;

CREATE TABLE _task_fence (
    run uuid REFERENCES _graph_run ON DELETE CASCADE,
    task uuid,
    started_at timestamptz NOT NULL,
    PRIMARY KEY (run, task)
);

CREATE TABLE _graph_read (
    id uuid PRIMARY KEY,
    expires_at timestamptz NOT NULL,
    request bytea NOT NULL
);

CREATE TABLE _child_session (
    session bigint PRIMARY KEY REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    parent uuid NOT NULL
);
CREATE INDEX ON _child_session (parent);

CREATE TABLE _call_lease (
    session bigint REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    name uuid,
    owner uuid NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (session, name)
);

ALTER TABLE _attempt ADD graph_run uuid;
ALTER TABLE _checkpoint RENAME graph_run TO metadata_run;
ALTER TABLE _checkpoint ADD graph_run uuid;
ALTER TABLE _checkpoint_write ADD graph_run uuid;

-- Readers used to pass over the batches of an attempt that went on after its retry had begun.
DELETE FROM _stream_batch b WHERE EXISTS (
    SELECT FROM _stream_batch retry
    WHERE (retry.stream, retry.activity) = (b.stream, b.activity)
        AND retry.attempt > b.attempt AND retry.position < b.position);
ALTER TABLE _stream_batch DROP activity, DROP attempt, DROP number, ADD id uuid;
CREATE UNIQUE INDEX ON _stream_batch (id) WHERE id IS NOT NULL;
ALTER TABLE _stream DROP counts, ALTER run DROP NOT NULL;

-- Every blob that a step, a checkpoint, a graph run or a recorded call keeps alive.
CREATE OR REPLACE VIEW _pin AS
SELECT input AS blob, session FROM _attempt WHERE input IS NOT NULL
UNION ALL SELECT result, session FROM _attempt WHERE result IS NOT NULL
UNION ALL SELECT details, session FROM _attempt WHERE details IS NOT NULL
UNION ALL SELECT v.blob, a.session FROM _input_value v JOIN _attempt a ON a.input = v.input
UNION ALL SELECT b.blob, s.session FROM _stream_batch b JOIN _stream s ON s.id = b.stream
UNION ALL SELECT input, session FROM _graph_run WHERE input IS NOT NULL
UNION ALL SELECT output, session FROM _graph_run WHERE output IS NOT NULL
UNION ALL SELECT document, session FROM _checkpoint
UNION ALL SELECT v.blob, c.session FROM _checkpoint_value v JOIN _checkpoint c ON c.ref = v.checkpoint
UNION ALL SELECT blob, session FROM _checkpoint_write
UNION ALL SELECT blob, session FROM _call WHERE session IS NOT NULL
UNION ALL SELECT c.blob, r.session FROM _call c JOIN _run r ON r.id = c.run WHERE c.session IS NULL;

-- This is as before. Replacing it takes in the column that its table has gained.
CREATE OR REPLACE VIEW _attempt_status AS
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
    a.inherited_from::text AS inherited_from_run_id,
    (SELECT name FROM _graph_run WHERE id = a.graph_run) AS graph_run_id, a.agent
FROM _attempt_status a
JOIN _scope s ON s.id = a.session
LEFT JOIN _scope w ON w.id = a.workflow
WHERE a.is_final;
COMMENT ON COLUMN steps.agent IS 'The subgraph or subagent that it belongs to. Null for the root graph.';
COMMENT ON COLUMN steps.graph_run_id IS 'The call of a graph that it belongs to. Null outside store.graphs.';

CREATE OR REPLACE VIEW model_calls AS
SELECT s.namespace, s.name AS session_id, w.name AS workflow_id,
    CASE WHEN r.id IS NULL OR r.workflow IS NOT NULL THEN c.run::text END AS run_id,
    split_part(c.key, chr(31), 1) COLLATE "default" AS activity_id,
    coalesce(c.attempt, (SELECT min(attempt) FROM _attempt_call made
        WHERE (made.mark, made.nonce) = (c.mark, c.nonce))) AS attempt,
    c.graph, c.node, c.called_at, c.provider, c.model, c.service_tier, c.input_tokens,
    coalesce(c.cache_read_tokens, 0) AS cached_input_tokens,
    coalesce(c.cache_write_tokens, 0) AS cache_write_tokens, c.output_tokens,
    coalesce(c.output_reasoning_tokens, 0) AS reasoning_tokens,
    c.input_tokens + c.output_tokens AS total_tokens, trim_scale(c.cost) AS cost, c.lost, own.labels,
    (SELECT name FROM _graph_run WHERE id = c.graph_run) AS graph_run_id, c.agent
FROM _priced_call c
LEFT JOIN _session own ON own.id = c.session
JOIN _scope s ON s.id = c.session
LEFT JOIN _run r ON r.id = c.run
LEFT JOIN _scope w ON w.id = r.workflow;
COMMENT ON COLUMN model_calls.agent IS 'The subgraph or subagent that made it. Null for the root graph.';
COMMENT ON COLUMN model_calls.graph_run_id IS 'The call of a graph that it belongs to. Null outside store.graphs.';

-- An exception in a subgraph also fails the node or activity that called it, and one in a task of the
-- Functional API its entrypoint. These are such outer steps, which count as no failure of their own.
CREATE VIEW _passed_on_failure AS
SELECT run, key, attempt FROM _attempt a WHERE EXISTS (
    SELECT FROM _attempt inside
    WHERE inside.session = a.session AND inside.status IN ('failed', 'timed_out')
        AND NOT inside.rejected AND inside.ended_at BETWEEN a.started_at AND a.ended_at
        AND (starts_with(inside.checkpoint_ns || ':', concat_ws('|', a.checkpoint_ns, a.node) || ':')
            OR ((a.kind, inside.kind) = ('activity', 'graph') AND (a.run, a.error) = (inside.run, inside.error))
            OR (inside.checkpoint_id = a.checkpoint_id AND inside.graph = a.node
                AND inside.node <> inside.graph AND inside.path IS NOT NULL AND a.path IS NULL)));

-- A graph run that is queued, or that no worker has taken, now counts as open.
CREATE OR REPLACE VIEW _session_summary AS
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
        count(*) FILTER (WHERE status IN ('failed', 'timed_out') AND NOT EXISTS (
            SELECT FROM _passed_on_failure WHERE (run, key, attempt) = (a.run, a.key, a.attempt) OFFSET 0
        )) AS failed_steps,
        bool_or(status = 'interrupted') AS interrupted, bool_or(status = 'running') AS running,
        array_agg(DISTINCT graph) FILTER (WHERE graph IS NOT NULL) AS graphs,
        min(started_at) AS first_at, max(coalesce(ended_at, started_at)) AS last_at
    FROM _attempt_status a
    WHERE session = s.id AND joined_run = ANY (served.runs) AND is_final AND inherited_from IS NULL
) a,
LATERAL (
    SELECT count(*) AS checkpoints, count(*) - count(DISTINCT (ns, parent_id)) AS forks,
        min(written_at) AS first_at, max(written_at) AS last_at
    FROM _checkpoint WHERE session = s.id
) c,
LATERAL (
    SELECT count(*) AS runs, coalesce(bool_or(status = 'running'), false)
            OR EXISTS (SELECT FROM _graph_run WHERE session = s.id AND ended_at IS NULL) AS open,
        (array_agg(status ORDER BY closed_at DESC))[1] AS last_status,
        (array_agg(error ORDER BY closed_at DESC, error))[1] AS last_error, max(started_at) AS newest_at,
        min(started_at) AS first_at, max(coalesce(closed_at, started_at)) AS last_at
    FROM _run WHERE id = ANY (served.runs) AND workflow IS NOT NULL
) r,
LATERAL (
    -- The thread was last used outside Temporal.
    SELECT NOT r.open AND (r.runs = 0 OR (t.run IS NULL AND t.changed_at > r.newest_at)) AS is_latest
) graph;

CREATE VIEW _graph_run_summary AS
SELECT r.session, r.position, s.namespace, s.name AS session_id, r.name AS graph_run_id, r.graph,
    r.status, r.error, r.created_at, r.started_at, r.ended_at,
    coalesce(r.started_at, r.ended_at, now()) - r.created_at AS queue_time,
    r.ended_at - r.started_at AS duration, used.total_tokens, used.cost, r.workflow_id
FROM _graph_run r JOIN _scope s ON s.id = r.session LEFT JOIN LATERAL (
    SELECT coalesce(sum(input_tokens + output_tokens), 0)::bigint AS total_tokens,
        trim_scale(sum(cost)) AS cost
    FROM _priced_call WHERE graph_run = r.id
) used ON true
WHERE r.method = 'run';

CREATE VIEW graph_runs AS
SELECT namespace, session_id, graph_run_id, graph, status, error, created_at, started_at, ended_at,
    queue_time, duration, total_tokens, cost, workflow_id
FROM _graph_run_summary;
COMMENT ON COLUMN graph_runs.namespace IS 'The Temporal namespace.';
COMMENT ON COLUMN graph_runs.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';
COMMENT ON COLUMN graph_runs.graph_run_id IS 'The run_id of its config, or else a random one. It is unique in its session.';
COMMENT ON COLUMN graph_runs.graph IS 'The name of the graph.';
COMMENT ON COLUMN graph_runs.status IS 'queued, running, completed, interrupted (it waits for an answer), failed, cancelled, rolled_back, or terminated if its workflow closed first.';
COMMENT ON COLUMN graph_runs.error IS 'Why it failed. Only the type where delta is off or redacted.';
COMMENT ON COLUMN graph_runs.created_at IS 'When it was called.';
COMMENT ON COLUMN graph_runs.started_at IS 'When a worker took it. Null until then.';
COMMENT ON COLUMN graph_runs.ended_at IS 'When it ended. Null until then.';
COMMENT ON COLUMN graph_runs.queue_time IS 'How long it waited for its turn and for a worker, or has so far.';
COMMENT ON COLUMN graph_runs.duration IS 'ended_at minus started_at.';
COMMENT ON COLUMN graph_runs.total_tokens IS 'The input and output tokens of its model calls.';
COMMENT ON COLUMN graph_runs.cost IS 'The cost of those of its model calls that have a price.';
COMMENT ON COLUMN graph_runs.workflow_id IS 'The Temporal workflow id that runs it.';
