-- Messages and tool calls. database/tables.py says what each table and column is for.

ALTER VIEW _message RENAME TO _old_message;

CREATE TABLE _message (
    run uuid,
    fingerprint bigint NOT NULL,
    identity bigint NOT NULL,
    id bigint,
    parent_call bigint,
    attempt integer,
    number integer,
    in_task boolean NOT NULL,
    is_linkable boolean NOT NULL DEFAULT false,
    text_complete boolean,
    key text COLLATE "C",
    kind text NOT NULL,
    role text NOT NULL,
    place text,
    agent text,
    state_key text,
    copy_path text,
    message_id text,
    name text,
    tool_call_id text,
    text text
);

CREATE TABLE _tool_call (
    run uuid,
    call bigint NOT NULL,
    duration interval,
    attempt integer,
    number integer,
    place integer,
    failed boolean,
    key text COLLATE "C",
    kind text NOT NULL,
    tool_call_id text,
    name text,
    arguments jsonb
);

-- ANALYZE would keep samples of these in pg_statistic, and no query plan needs them.
ALTER TABLE _message ALTER text SET STATISTICS 0, ALTER name SET STATISTICS 0;
ALTER TABLE _tool_call ALTER arguments SET STATISTICS 0;

-- Revision 0002 listed a row's messages in two jsonb arrays, and judged them whenever they were
-- read. This judges them once more, by the same rules, and keeps the result.
CREATE FUNCTION _old_digest(given text) RETURNS bigint LANGUAGE sql IMMUTABLE STRICT
RETURN CAST(CAST('x0000' || encode(decode(given, 'base64'), 'hex') AS bit(64)) AS bigint);

WITH called AS (
    SELECT *, bool_or(is_step AND path IS NULL AND node = task_graph) OVER superstep AS has_caller,
        coalesce(is_step AND path IS NULL AND node = task_graph, false) AS is_caller
    FROM (
        SELECT session, run, key, attempt, kind, node, path, checkpoint_ns, checkpoint_id, started_at,
            ended_at, messages, is_step, max(graph) FILTER (WHERE path IS NOT NULL AND node <> graph)
                OVER (PARTITION BY session, run, checkpoint_id) AS task_graph
        FROM _message_row
    ) steps WINDOW superstep AS (PARTITION BY session, run, checkpoint_id)
), placed AS (
    SELECT *, row_number() OVER superstep AS turn, max(ended_at) OVER superstep AS placed_at
    FROM called
    WINDOW superstep AS (
        PARTITION BY session, run, coalesce(checkpoint_id::text, key)
        ORDER BY is_caller, path NULLS FIRST, is_step AND kind <> 'update',
            node COLLATE "C", started_at, key)
), listed AS (
    SELECT session, run, key, attempt, n, is_step, coalesce(has_caller, false) AND path IS NOT NULL AS in_task,
        dense_rank() OVER (PARTITION BY session ORDER BY placed_at, checkpoint_id, turn, run, key) AS source,
        2 * coalesce(cardinality(string_to_array(checkpoint_ns, '|')), 0) - is_caller::int AS depth,
        entry ->> 'p' COLLATE "C" AS print, entry ->> 'i' COLLATE "C" AS id, (entry ->> 'k')::int AS known
    FROM placed, _entries_of(messages, NULL)
), judged AS (
    SELECT *, coalesce(known < count(*) OVER earlier, false) AS was_known,
        coalesce(is_step AND last_value(depth) OVER earlier > depth
            AND coalesce(last_value(id) OVER earlier = id, true), false) AS is_passed_on,
        coalesce(_old_digest(id), hashtextextended(concat_ws(' ', run, key, n), 0)) AS identity
    FROM listed
    WINDOW earlier AS (
        PARTITION BY session, print ORDER BY source GROUPS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
), counted AS (
    -- A step that passes on several equal messages passes on the last ones before it.
    SELECT *, count(*) FILTER (WHERE NOT (was_known OR is_passed_on))
            OVER (PARTITION BY session, print ORDER BY source, n)
        - CASE WHEN is_passed_on THEN row_number() OVER (
            PARTITION BY session, print, source, is_passed_on ORDER BY n DESC) - 1 ELSE 0 END AS nth
    FROM judged
), linked AS (
    SELECT run, key, attempt, n, in_task, was_known, is_passed_on, first_value(identity) OVER (
        PARTITION BY session, print, nth ORDER BY was_known OR is_passed_on) AS identity
    FROM counted
), entries AS MATERIALIZED (
    -- Also those of attempts that are not final, since the reconciler may yet accept one.
    SELECT a.run, a.key, a.attempt, e.n, e.entry, e.copy, _message_of(a.whole, e.copy) AS message,
        a.checkpoint_ns, coalesce(l.in_task, false) AS in_task,
        -- A call without a thread has a namespace of its own, which is no subgraph's.
        CASE WHEN a.checkpoint_ns LIKE 'call:%' AND NOT EXISTS (
            SELECT FROM _attempt root WHERE root.run = a.run AND root.checkpoint_ns IS NULL
        ) THEN regexp_replace(a.checkpoint_ns, '^[^|]*', '') ELSE a.checkpoint_ns END AS own_ns,
        CASE WHEN l.is_passed_on THEN 'repeat' WHEN e.entry ? 'k' THEN 'seen' ELSE 'said' END AS kind,
        coalesce(l.identity, _old_digest(e.entry ->> 'i'),
            hashtextextended(concat_ws(' ', a.run, a.key, e.n), 0)) AS identity,
        CASE WHEN NOT e.copy ? 'm' THEN coalesce(e.copy ->> 'a', '{messages,0}') END AS path
    FROM (
        SELECT *, delta #> '{}' AS whole FROM _attempt
        WHERE messages IS NOT NULL AND inherited_from IS NULL OFFSET 0
    ) a CROSS JOIN _entries_of(a.messages, a.message_copies) e
    LEFT JOIN linked l ON (l.run, l.key, l.attempt, l.n) = (a.run, a.key, a.attempt, e.n)
    WHERE l.was_known IS NOT TRUE
), said AS (
    INSERT INTO _message (run, key, attempt, number, kind, role, fingerprint, id, identity, place,
        in_task, is_linkable, agent, state_key, copy_path, text, text_complete, message_id, name,
        tool_call_id)
    SELECT run, key, attempt, n, kind, entry ->> 'r', _old_digest(entry ->> 'p'),
        _old_digest(entry ->> 'i'), identity, entry ->> 'l',
        in_task, in_task OR checkpoint_ns IS NOT NULL OR kind <> 'said',
        substring(own_ns FROM '([^|:]+)(?:[:][^|]*)?(?:\|\d+)*$'),
        (SELECT part FROM unnest(CAST(path AS text[])) part WHERE part !~ '^\d+$' LIMIT 1),
        CASE WHEN NOT copy ? 'x' THEN path END,
        _text_of(message, copy, ''), message IS NOT NULL AND copy -> 'x' IS DISTINCT FROM 'true',
        CASE WHEN copy -> 'f' ? 'id' THEN copy #>> '{f,id}' ELSE message ->> 'id' END,
        CASE WHEN copy -> 'f' ? 'name' THEN copy #>> '{f,name}' ELSE message ->> 'name' END,
        CASE WHEN copy -> 'f' ? 'tool_call_id' THEN copy #>> '{f,tool_call_id}'
            ELSE message ->> 'tool_call_id' END
    FROM entries
)
INSERT INTO _tool_call (run, key, attempt, number, place, kind, call, failed, tool_call_id, name,
    arguments)
SELECT run, key, attempt, n, c.number, 'call', _old_digest(entry -> 'c' ->> c.number), NULL,
    c.id, c.name, _parsed(c.arguments)
FROM entries, _calls_of(message, copy, jsonb_array_length(entry -> 'c')) c
UNION ALL
SELECT run, key, attempt, n, coalesce(jsonb_array_length(entry -> 'c'), 0), 'result',
    _old_digest(entry ->> 'o'), entry ? 'e', NULL, NULL, NULL
FROM entries WHERE entry ? 'o';

ALTER TABLE _message ADD PRIMARY KEY (run, key, attempt, number),
    ADD FOREIGN KEY (run, key, attempt) REFERENCES _attempt ON DELETE CASCADE;
ALTER TABLE _tool_call ADD PRIMARY KEY (run, key, attempt, number, place),
    ADD FOREIGN KEY (run, key, attempt, number) REFERENCES _message ON DELETE CASCADE;
CREATE INDEX ON _message (fingerprint) WHERE is_linkable;

-- A row that shows content has a delta or words. `backfill` fills the words in.
ALTER TABLE _attempt ADD words integer[];
ALTER TABLE _attempt ALTER words SET STATISTICS 0;
DROP INDEX _attempt_words_idx;
UPDATE _attempt SET words = '{}' WHERE message_copies IS NOT NULL AND delta IS NULL;
ALTER TABLE _session ADD needs_backfill boolean NOT NULL DEFAULT true;
ALTER TABLE _session ALTER needs_backfill SET DEFAULT false;
CREATE INDEX ON _session (namespace) WHERE needs_backfill;

-- This view had every column of `_attempt`, and a view cannot lose one. So each view that reads it
-- is replaced, in place and unchanged, to read the new one.
DO $$
DECLARE
    statements text[] = ARRAY(
        SELECT DISTINCT format('CREATE OR REPLACE VIEW %s AS %s',
            CAST(r.ev_class AS regclass), pg_get_viewdef(r.ev_class))
        FROM pg_depend d JOIN pg_rewrite r ON r.oid = d.objid
        WHERE d.refobjid = CAST('_attempt_status' AS regclass)
            AND r.ev_class NOT IN (d.refobjid, CAST('_message_row' AS regclass)));
    statement text;
BEGIN
    ALTER VIEW _attempt_status RENAME TO _old_attempt_status;
    -- `is_final` picks the one attempt that stands for a step: the one that Temporal accepted or,
    -- until that is known, the latest. A condition on `joined_run` keeps the planner from reading
    -- every run to find those of one session.
    CREATE VIEW _attempt_status AS
    SELECT r.id AS joined_run, r.workflow, CASE WHEN r.workflow IS NOT NULL THEN r.id::text END AS run_id,
        CASE WHEN a.pass = r.passes AND a.status IN ('completed', 'interrupted')
            THEN 'reported' ELSE a.status END AS shown_status,
        NOT a.rejected AND ((a.kind = 'activity' AND a.pass < r.passes) OR NOT EXISTS (
            SELECT FROM _attempt other
            WHERE other.run = a.run AND other.key = a.key AND NOT other.rejected
                AND (other.attempt > a.attempt OR (other.kind = 'activity' AND other.pass < r.passes))
            OFFSET 0  -- Keeps this a probe by key, for the few rows that need one.
        )) AS is_final,
        a.run, a.input, a.result, a.checkpoint_id, a.inherited_from, a.session, a.started_at,
        a.ended_at, a.attempt, a.pass, a.step, a.write_sequence, a.rejected, a.delta_complete, a.key,
        a.kind, a.status, a.graph, a.node, a.path, a.checkpoint_ns, a.error, a.codec_context, a.usage,
        a.delta, a.graph_run, a.words, a.agent, a.details
    FROM _attempt a JOIN _run r ON r.id = a.run
    WHERE a.kind NOT IN ('input', 'resume', 'carried');
    FOREACH statement IN ARRAY statements LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- The mentions that count: those of final steps, and of what graphs were given.
CREATE VIEW _final_message AS
SELECT a.session, a.kind AS step_kind, a.kind NOT IN ('input', 'carried') AS is_step, a.graph, a.node,
    a.step, a.path, a.checkpoint_ns, a.checkpoint_id, a.started_at, a.ended_at,
    coalesce(m.text, CASE WHEN m.text_complete THEN a.delta #> CAST(m.copy_path AS text[]) ->> 'content' END)
        AS shown_text, m.*
FROM _attempt a, LATERAL (
    SELECT * FROM _message WHERE (run, key, attempt) = (a.run, a.key, a.attempt) OFFSET 0
) m
WHERE a.kind IN ('input', 'carried') OR (
    SELECT is_final FROM _attempt_status WHERE (run, key, attempt) = (a.run, a.key, a.attempt));

-- A session's mentions in order. A message has the `position` of its first mention, and its last
-- version `is_shown`.
CREATE VIEW _mention AS
SELECT own.id AS session, m.* FROM _session own, LATERAL (
    WITH placed AS (
        -- Parallel tasks keep the order in which the state gets their writes, after what the
        -- superstep was given. An entrypoint returns after its tasks.
        SELECT run, key, attempt, number, kind, role, fingerprint, identity, place, agent, parent_call,
            state_key, copy_path, shown_text, text_complete, message_id, name, tool_call_id, step_kind,
            is_step, graph, node, step, checkpoint_ns, checkpoint_id, started_at, ended_at,
            kind IN ('said', 'seen') AS is_version,
            dense_rank() OVER superstep AS rank, max(ended_at) OVER superstep AS placed_at
        FROM _final_message WHERE session = own.id
        WINDOW superstep AS (
            PARTITION BY run, coalesce(checkpoint_id::text, key)
            ORDER BY CASE WHEN in_task THEN 1
                    WHEN path IS NULL AND step_kind IN ('input', 'carried', 'update') THEN 0 ELSE 2 END,
                path NULLS FIRST, is_step AND step_kind <> 'update', node COLLATE "C", started_at, key)
    ), ordered AS (
        SELECT *, row_number() OVER (ORDER BY placed_at, checkpoint_id, rank, run, key, number) AS turn
        FROM placed
    ), grouped AS (
        SELECT *, min(turn) FILTER (WHERE is_version) OVER same AS first_turn,
            turn = max(turn) FILTER (WHERE is_version) OVER same AS is_shown,
            bool_or(kind = 'ran') OVER same OR fingerprint <> first_value(fingerprint) OVER same AS edited,
            CASE WHEN bool_or(state_key = 'messages' AND kind <> 'ran') OVER same THEN 'messages'
                ELSE first_value(state_key) OVER same END AS shown_key,
            first_value(run) OVER same AS first_run, first_value(key) OVER same AS first_key,
            first_value(is_step) OVER same AS first_is_step, first_value(graph) OVER same AS first_graph,
            first_value(node) OVER same AS first_node, first_value(step) OVER same AS first_step,
            first_value(checkpoint_ns) OVER same AS first_ns, first_value(agent) OVER same AS first_agent,
            first_value(parent_call) OVER same AS first_parent_call,
            first_value(started_at) OVER same AS first_started_at,
            first_value(ended_at) OVER same AS created_at
        FROM ordered
        WINDOW same AS (
            PARTITION BY identity ORDER BY NOT is_version, turn
            ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    )
    SELECT *, dense_rank() OVER (ORDER BY first_turn) AS position, CASE
        WHEN first_parent_call IS NOT NULL THEN (
            SELECT jsonb_object_agg(t.call, t.tool_call_id)
            FROM _attempt a JOIN _tool_call t USING (run, key, attempt)
            WHERE a.session = own.id AND t.kind = 'call'
        ) ->> CAST(first_parent_call AS text) END AS parent_tool_call_id
    FROM grouped WHERE first_turn IS NOT NULL
) m;

CREATE OR REPLACE VIEW messages AS
SELECT s.namespace, s.name AS session_id, m.position, m.role, m.shown_text AS text,
    coalesce(m.text_complete, false) AS text_complete, m.message_id, m.name, m.tool_call_id,
    m.edited, m.created_at,
    (SELECT id::text FROM _run WHERE id = m.first_run AND workflow IS NOT NULL) AS run_id,
    CASE WHEN m.first_is_step THEN split_part(m.first_key, chr(31), 1) END COLLATE "default" AS activity_id,
    m.first_graph AS graph, m.first_node AS node, CASE WHEN m.first_is_step THEN m.first_step END AS step,
    coalesce(m.first_ns, '') AS checkpoint_ns, m.shown_key AS state_key, m.first_agent AS agent,
    m.parent_tool_call_id
FROM _scope s, LATERAL (SELECT * FROM _mention WHERE session = s.id AND is_shown OFFSET 0) m;

-- Models reuse the ids of calls, or give none. So a call's result is the next one with its digest,
-- and several such calls of one message are answered in their order.
CREATE OR REPLACE VIEW tool_calls AS
SELECT s.namespace, s.name AS session_id, c.position, c.tool_call_id,
    c.ran_name AS name, c.ran_arguments AS arguments,
    CASE WHEN c.result_position IS NULL THEN 'pending' WHEN c.result_failed THEN 'error' ELSE 'success' END
        AS status,
    c.result_position, c.created_at AS called_at,
    CASE WHEN c.result_position <> c.position THEN coalesce(c.result_duration, (
        -- Under the other agent plugins, a tool's step bears its name but returns no message.
        SELECT a.ended_at - a.started_at FROM _attempt_status a
        WHERE a.run = c.first_run AND a.node = c.name AND a.step IS NULL AND a.kind = 'activity'
            AND a.is_final AND a.started_at > c.first_started_at
        ORDER BY length(a.key), a.key OFFSET c.nth_of_name - 1 LIMIT 1
    )) END AS duration, c.first_graph AS graph, c.first_node AS node,
    c.shown_key AS state_key, c.first_agent AS agent, c.parent_tool_call_id
FROM _scope s, LATERAL (
    WITH events AS (
        SELECT m.position, m.turn, m.created_at, m.first_run, m.first_key, m.first_started_at,
            m.first_graph, m.first_node, m.shown_key, m.first_agent, m.first_parent_call,
            m.parent_tool_call_id, t.place, t.call, t.failed, t.tool_call_id, t.name, t.arguments,
            CASE WHEN m.kind = 'ran' THEN 'ran' ELSE t.kind END AS kind,
            coalesce(t.duration, CASE WHEN m.first_is_step THEN m.created_at - m.first_started_at END)
                AS duration,
            max(m.position) FILTER (WHERE t.kind = 'call') OVER (
                PARTITION BY t.call, m.first_parent_call ORDER BY m.position) AS asked_at
        FROM _mention m, LATERAL (
            SELECT * FROM _tool_call
            WHERE (run, key, attempt, number) = (m.run, m.key, m.attempt, m.number) OFFSET 0
        ) t
        WHERE m.session = s.id AND (m.is_shown OR m.kind = 'ran')
    ), numbered AS (
        SELECT *, CASE WHEN kind = 'ran' THEN 1 ELSE row_number() OVER (
                PARTITION BY call, first_parent_call, asked_at, kind ORDER BY position, place) END AS nth,
            row_number() OVER (
                PARTITION BY first_run, first_key, name, kind ORDER BY position, place) AS nth_of_name
        FROM events
    )
    -- In each window, the call comes first, then how it ran, and then its result.
    SELECT *, min(position) FILTER (WHERE kind = 'result') OVER same AS result_position,
        bool_or(failed) OVER same AS result_failed,
        min(duration) FILTER (WHERE kind = 'result') OVER same AS result_duration,
        nth_value(name, ran) OVER same AS ran_name, nth_value(arguments, ran) OVER same AS ran_arguments
    FROM (
        SELECT *, CAST(1 + count(*) FILTER (WHERE kind = 'ran') OVER (
            PARTITION BY call, first_parent_call, asked_at, nth) AS int) AS ran
        FROM numbered
    ) counted
    WINDOW same AS (
        PARTITION BY call, first_parent_call, asked_at, nth ORDER BY kind, turn
        ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
) c
WHERE c.kind = 'call';

COMMENT ON COLUMN messages.edited IS 'True if it came again with its id and other content, which is shown, or if one of its calls ran with other arguments.';
COMMENT ON COLUMN messages.state_key IS 'The key of the state that holds it. Where delta is off, only messages is shown.';
COMMENT ON COLUMN messages.agent IS 'The subgraph or subagent that it first appeared in. Null for the root graph.';
COMMENT ON COLUMN messages.parent_tool_call_id IS 'The call whose tool started that agent. Null where delta is off.';
COMMENT ON COLUMN tool_calls.name IS 'The tool that ran.';
COMMENT ON COLUMN tool_calls.arguments IS 'A copy of the arguments that it ran with. A string if they are not valid JSON.';
COMMENT ON COLUMN tool_calls.result_position IS 'The position of the message that answers it. Its own, where the provider ran the tool.';
COMMENT ON COLUMN tool_calls.duration IS 'How long the tool ran or, where that was not observed, the step that returned its result.';
COMMENT ON COLUMN tool_calls.state_key IS 'That of the message that made the call.';
COMMENT ON COLUMN tool_calls.agent IS 'The subgraph or subagent that made the call. Null for the root graph.';
COMMENT ON COLUMN tool_calls.parent_tool_call_id IS 'The call whose tool started that agent. Null where delta is off.';

DROP VIEW _old_message, _message_row, _old_attempt_status;
DROP FUNCTION _old_digest, _searchable, _words, _calls_of, _entries_of, _message_of, _parsed, _text_of;
ALTER TABLE _attempt DROP messages, DROP message_copies;

-- Temporal's history still has a deleted thread's activities, and the reconciler or a late worker
-- would write them again. Both insert or upsert, so this covers every writer. A graph that had
-- loaded the thread before its deletion may go on to start more activities, with the old state.
ALTER TABLE _attempt ADD loaded_at timestamptz;
CREATE OR REPLACE FUNCTION _leave_out_deleted_content() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM FROM _scope WHERE id = NEW.session FOR KEY SHARE;  -- Waits for a deletion under way.
    IF least(NEW.started_at, NEW.loaded_at) < (SELECT cleared_at FROM _session WHERE id = NEW.session) THEN
        NEW.delta = NULL;
        NEW.delta_complete = false;
        NEW.words = NULL;
        NEW.input = NULL;
        NEW.result = NULL;
        NEW.details = NULL;
        NEW.error = split_part(NEW.error, ': ', 1);
        NEW.status = replace(NEW.status, 'interrupted', 'cancelled');
    END IF;
    NEW.loaded_at = NULL;
    RETURN NEW;
END $$;

-- The reconciler, or an attempt that ends late, may write a step after its run was rolled back.
CREATE FUNCTION _leave_out_rolled_back_words() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM FROM _scope WHERE id = NEW.session FOR KEY SHARE;  -- Waits for a rollback under way.
    IF (SELECT status FROM _graph_run WHERE id = NEW.graph_run) = 'rolled_back' THEN
        NEW.words = NULL;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER leave_out_rolled_back_words BEFORE INSERT ON _attempt
FOR EACH ROW WHEN (NEW.graph_run IS NOT NULL) EXECUTE FUNCTION _leave_out_rolled_back_words();

-- Only an upsert sets `started_at`, and the same statement then adds the row's new messages.
CREATE FUNCTION _drop_replaced_messages() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    DELETE FROM _message WHERE (run, key, attempt) = (OLD.run, OLD.key, OLD.attempt);
    RETURN NEW;
END $$;
CREATE TRIGGER drop_replaced_messages BEFORE UPDATE OF started_at ON _attempt
FOR EACH ROW WHEN (OLD.status = 'completed') EXECUTE FUNCTION _drop_replaced_messages();

-- Whether one step ran within another: in a subgraph of its node, or as a task that it called.
-- Only a task of the Functional API has a `task_path` here.
CREATE FUNCTION _is_within(ns text, checkpoint uuid, task_path text,
    outer_ns text, outer_checkpoint uuid, outer_task_path text, outer_node text)
RETURNS boolean LANGUAGE sql STABLE
RETURN outer_node IS NOT NULL AND coalesce(
    starts_with(regexp_replace(ns, '[:][^|]*', '', 'g') || '|',
        concat_ws('|', regexp_replace(outer_ns, '[:][^|]*', '', 'g'), outer_node, ''))
    OR (checkpoint = outer_checkpoint
        AND starts_with(task_path, coalesce(outer_task_path || '.', ''))), false);

CREATE FUNCTION _admit_message() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    own record;
BEGIN
    SELECT kind, checkpoint_ns, num_nonnulls(delta, input, result) = 0 OR (graph_run IS NOT NULL
        AND (SELECT status FROM _graph_run WHERE id = graph_run) = 'rolled_back') AS is_gone
    INTO own FROM _attempt WHERE (run, key, attempt) = (NEW.run, NEW.key, NEW.attempt);
    IF own.is_gone THEN
        RETURN NULL;  -- Its thread was deleted, or its run rolled back.
    END IF;
    -- A plain chat has none of these, and so pays nothing for their index.
    NEW.is_linkable = NEW.kind = 'seen' OR NEW.in_task OR own.checkpoint_ns IS NOT NULL
        OR own.kind = 'workflow';
    RETURN NEW;
END $$;
CREATE TRIGGER admit_message BEFORE INSERT ON _message FOR EACH ROW EXECUTE FUNCTION _admit_message();

-- A step cannot tell from its input that another row has one of its messages: a step within it,
-- whose messages it passes on, or a later one that was written first. Giving both one identity here
-- costs no round trip, and covers the rows of the same statement.
CREATE FUNCTION _link_messages() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    own record;
    pair record;
BEGIN
    FOR own IN
        SELECT * FROM (
            SELECT run, key, attempt, in_task, array_agg(DISTINCT fingerprint) AS fingerprints
            FROM added WHERE kind = 'said' GROUP BY run, key, attempt, in_task
        ) step, LATERAL (
            SELECT session, node, checkpoint_ns, checkpoint_id, ended_at,
                CASE WHEN in_task THEN path END AS task_path
            FROM _attempt WHERE (run, key, attempt) = (step.run, step.key, step.attempt) OFFSET 0
        ) a
        WHERE EXISTS (
            SELECT FROM _message WHERE fingerprint = ANY (fingerprints) AND is_linkable
                AND (run, key) <> (step.run, step.key) OFFSET 0)
        ORDER BY ended_at, length(checkpoint_ns) DESC NULLS LAST, length(task_path) DESC NULLS LAST
    LOOP
        FOR pair IN
            WITH alike AS (
                SELECT m.fingerprint, m.identity, m.id, m.kind, m.number, a.node, a.ended_at,
                    _is_within(a.checkpoint_ns, a.checkpoint_id, a.task_path,
                        own.checkpoint_ns, own.checkpoint_id, own.task_path, own.node) AS is_inside,
                    a.ended_at > own.ended_at AND (m.run, m.key) NOT IN (SELECT run, key FROM added)
                        AND (m.kind = 'seen' OR _is_within(own.checkpoint_ns, own.checkpoint_id, own.task_path,
                            a.checkpoint_ns, a.checkpoint_id, a.task_path, a.node)) AS came_first
                FROM _message m, LATERAL (
                    SELECT session, rejected, node, checkpoint_ns, checkpoint_id, ended_at,
                        CASE WHEN m.in_task THEN path END AS task_path
                    FROM _attempt WHERE (run, key, attempt) = (m.run, m.key, m.attempt) OFFSET 0
                ) a
                WHERE m.fingerprint = ANY (own.fingerprints) AND m.is_linkable
                    AND m.kind IN ('said', 'seen', 'repeat') AND (m.run, m.key) <> (own.run, own.key)
                    AND a.session = own.session AND NOT a.rejected
            ), sides AS (
                -- A node passes each message on only once.
                SELECT false AS is_own, fingerprint, identity, max(id) AS id, max(number) AS number,
                    bool_or(is_inside) AS is_inside, min(greatest(ended_at - own.ended_at,
                        own.ended_at - ended_at)) AS distance
                FROM alike GROUP BY fingerprint, identity
                HAVING bool_or(is_inside OR came_first)
                    AND NOT bool_or(node IS NOT DISTINCT FROM own.node AND NOT is_inside AND kind <> 'seen')
                UNION ALL SELECT true, fingerprint, identity, id, number, NULL, NULL FROM _message
                WHERE (run, key, attempt) = (own.run, own.key, own.attempt) AND kind = 'said'
            ), ranked AS (
                -- Equal messages pair by an id that both sides have, and the others from the last one on.
                SELECT *, row_number() OVER (
                    PARTITION BY fingerprint, shared_id, is_own ORDER BY distance, number DESC) AS nth
                FROM (
                    SELECT *, CASE WHEN bool_or(is_own) OVER same <> bool_and(is_own) OVER same THEN id END
                        AS shared_id
                    FROM sides WINDOW same AS (PARTITION BY fingerprint, id)
                ) compared
            )
            SELECT max(number) FILTER (WHERE is_own) AS number, bool_or(is_inside) AS is_inside,
                max(identity) FILTER (WHERE NOT is_own) AS identity
            FROM ranked GROUP BY fingerprint, shared_id, nth HAVING count(*) = 2 AND count(DISTINCT id) < 2
        LOOP
            UPDATE _message SET identity = pair.identity, is_linkable = true,
                kind = CASE WHEN pair.is_inside THEN 'repeat' ELSE 'said' END
            WHERE (run, key, attempt, number) = (own.run, own.key, own.attempt, pair.number);
        END LOOP;
    END LOOP;
    RETURN NULL;
END $$;
CREATE TRIGGER link_messages AFTER INSERT ON _message REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION _link_messages();
