-- The schema as the migrations leave it: functions, tables, views, indexes and triggers.
-- tables.py, beside this file, says what each table and column is for.
-- Do not edit this. Change the newest revision, and run `python -m tests.infrastructure.schema`.

CREATE SCHEMA stepstore;

CREATE COLLATION stepstore._unicode (provider = builtin, locale = 'C.UTF-8');

CREATE FUNCTION stepstore._admit_message() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'stepstore'
    AS $$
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

CREATE FUNCTION stepstore._buckets(terms text[]) RETURNS integer[]
    LANGUAGE plpgsql IMMUTABLE STRICT COST 1000 PARALLEL SAFE
    AS $$
BEGIN
    RETURN ARRAY(SELECT hashtext(term COLLATE "C") & 8191 FROM unnest(terms) term);
END $$;

CREATE FUNCTION stepstore._drop_replaced_messages() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'stepstore'
    AS $$
BEGIN
    DELETE FROM _message WHERE (run, key, attempt) = (OLD.run, OLD.key, OLD.attempt);
    RETURN NEW;
END $$;

CREATE FUNCTION stepstore._folded(given text) RETURNS text
    LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE
    SET search_path TO 'stepstore'
    AS $$
BEGIN
    IF octet_length(given) = length(given) THEN
        RETURN lower(given COLLATE "C");
    END IF;
    -- `lower` keeps the sharp s and the final sigma, and may give a capital I's dot a mark of its own.
    RETURN replace(replace(
        translate(lower(normalize(given, NFKC) COLLATE _unicode), chr(8217) || chr(962), chr(39) || chr(963)),
        chr(223), 'ss'), 'i' || chr(775), 'i');
END $$;

CREATE FUNCTION stepstore._is_within(ns text, checkpoint uuid, task_path text, outer_ns text, outer_checkpoint uuid, outer_task_path text, outer_node text) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN ((outer_node IS NOT NULL) AND COALESCE((starts_with((regexp_replace(ns, '[:][^|]*'::text, ''::text, 'g'::text) || '|'::text), concat_ws('|'::text, regexp_replace(outer_ns, '[:][^|]*'::text, ''::text, 'g'::text), outer_node, '')) OR ((checkpoint = outer_checkpoint) AND starts_with(task_path, COALESCE((outer_task_path || '.'::text), ''::text)))), false));

CREATE FUNCTION stepstore._keyed(key bytea, digest uuid) RETURNS uuid
    LANGUAGE sql IMMUTABLE
    RETURN (encode(substr(sha256((key || uuid_send(digest))), 1, 16), 'hex'::text))::uuid;

CREATE FUNCTION stepstore._label_terms(labels jsonb) RETURNS text[]
    LANGUAGE plpgsql IMMUTABLE STRICT COST 1000 PARALLEL SAFE
    SET search_path TO 'stepstore'
    AS $$
BEGIN
    RETURN ARRAY(
        SELECT _folded(term) FROM jsonb_each_text(labels), unnest(ARRAY[value, key || '=' || value]) term);
END $$;

CREATE FUNCTION stepstore._leave_out_deleted_content() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'stepstore'
    AS $$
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

CREATE FUNCTION stepstore._leave_out_rolled_back_words() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'stepstore'
    AS $$
BEGIN
    PERFORM FROM _scope WHERE id = NEW.session FOR KEY SHARE;  -- Waits for a rollback under way.
    IF (SELECT status FROM _graph_run WHERE id = NEW.graph_run) = 'rolled_back' THEN
        NEW.words = NULL;
    END IF;
    RETURN NEW;
END $$;

CREATE FUNCTION stepstore._link_messages() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'stepstore'
    AS $$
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

CREATE FUNCTION stepstore._name_buckets(given text) RETURNS integer[]
    LANGUAGE plpgsql IMMUTABLE STRICT COST 1000 PARALLEL SAFE
    SET search_path TO 'stepstore'
    AS $$
DECLARE
    letters text[] = string_to_array(_folded(given), NULL);
BEGIN
    RETURN _buckets(ARRAY(
        SELECT a || b || c FROM unnest(letters, letters[2:], letters[3:]) run (a, b, c)
        WHERE c IS NOT NULL));
END $$;

CREATE FUNCTION stepstore._note_change() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    NEW.changed_at = clock_timestamp();
    RETURN NEW;
END $$;

CREATE FUNCTION stepstore._word_buckets(words integer[]) RETURNS integer[]
    LANGUAGE plpgsql IMMUTABLE STRICT COST 1000 PARALLEL SAFE
    AS $$
BEGIN
    RETURN ARRAY(SELECT word & 4095 FROM unnest(words) word WHERE word >= 0);
END $$;

CREATE TABLE stepstore._log_key (
    only_row boolean DEFAULT true NOT NULL,
    key bytea DEFAULT (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())) NOT NULL,
    CONSTRAINT _log_key_only_row_check CHECK (only_row)
);

CREATE FUNCTION stepstore.log_digest(namespace text, session_id text) RETURNS text
    LANGUAGE sql STABLE
    RETURN (SELECT (stepstore._keyed(_log_key.key, (encode(substr(sha256((((int8send((length(n.n))::bigint) || n.n) || int8send((length(s.s))::bigint)) || s.s)), 1, 16), 'hex'::text))::uuid))::text AS _keyed FROM stepstore._log_key, convert_to(log_digest.namespace, 'UTF8'::name) n(n), convert_to(log_digest.session_id, 'UTF8'::name) s(s));

CREATE TABLE stepstore._api_assistant (
    namespace text NOT NULL,
    id uuid NOT NULL,
    made_by uuid,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    updated_at timestamp with time zone DEFAULT now() NOT NULL,
    version integer NOT NULL,
    terms text[] NOT NULL
);

CREATE TABLE stepstore._api_assistant_version (
    namespace text NOT NULL,
    id uuid NOT NULL,
    version integer NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    document bytea NOT NULL
);

CREATE TABLE stepstore._api_cron (
    id uuid NOT NULL,
    assistant uuid NOT NULL,
    thread uuid,
    runs_as uuid,
    session bigint,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    updated_at timestamp with time zone DEFAULT now() NOT NULL,
    next_at timestamp with time zone,
    end_time timestamp with time zone,
    is_enabled boolean NOT NULL,
    namespace text NOT NULL,
    graph text NOT NULL,
    terms text[] NOT NULL,
    document bytea NOT NULL
);

CREATE TABLE stepstore._api_key (
    namespace text NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    document bytea NOT NULL
);

CREATE TABLE stepstore._api_run (
    id uuid NOT NULL,
    assistant uuid NOT NULL,
    session bigint NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    due_at timestamp with time zone,
    tries integer DEFAULT 0 NOT NULL,
    graph text NOT NULL,
    chores text[] NOT NULL,
    outcome text,
    document bytea NOT NULL,
    call bytea
);

CREATE TABLE stepstore._api_thread (
    session bigint NOT NULL,
    id uuid NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    updated_at timestamp with time zone DEFAULT now() NOT NULL,
    is_temporary boolean NOT NULL,
    namespace text NOT NULL,
    terms text[] NOT NULL,
    document bytea
);

CREATE TABLE stepstore._attempt (
    run uuid NOT NULL,
    input uuid,
    result uuid,
    checkpoint_id uuid,
    inherited_from uuid,
    session bigint NOT NULL,
    started_at timestamp with time zone NOT NULL,
    ended_at timestamp with time zone,
    attempt integer NOT NULL,
    pass integer NOT NULL,
    step integer,
    write_sequence integer,
    rejected boolean DEFAULT false NOT NULL,
    delta_complete boolean NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    status text NOT NULL,
    graph text,
    node text,
    path text COLLATE pg_catalog."C",
    checkpoint_ns text,
    error text,
    codec_context jsonb,
    usage jsonb,
    delta jsonb,
    agent text,
    details uuid,
    graph_run uuid,
    words integer[],
    loaded_at timestamp with time zone,
    changed_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL
);
ALTER TABLE ONLY stepstore._attempt ALTER COLUMN delta SET STORAGE MAIN;
ALTER TABLE ONLY stepstore._attempt ALTER COLUMN words SET STATISTICS 0;

CREATE TABLE stepstore._run (
    id uuid NOT NULL,
    session bigint NOT NULL,
    workflow bigint,
    started_at timestamp with time zone NOT NULL,
    closed_at timestamp with time zone,
    reconciled_at timestamp with time zone,
    due_at timestamp with time zone,
    leased_until timestamp with time zone,
    reconciled_event bigint DEFAULT 0 NOT NULL,
    resume_event bigint DEFAULT 1 NOT NULL,
    passes integer DEFAULT 0 NOT NULL,
    all_activities boolean NOT NULL,
    status text DEFAULT 'running'::text NOT NULL,
    workflow_type text,
    reconciled_event_at timestamp with time zone,
    only_loaded boolean DEFAULT false NOT NULL,
    error text,
    left_question boolean DEFAULT false NOT NULL
);

CREATE VIEW stepstore._attempt_status AS
 SELECT r.id AS joined_run,
    r.workflow,
        CASE
            WHEN (r.workflow IS NOT NULL) THEN (r.id)::text
            ELSE NULL::text
        END AS run_id,
        CASE
            WHEN ((a.pass = r.passes) AND (a.status = ANY (ARRAY['completed'::text, 'interrupted'::text]))) THEN 'reported'::text
            ELSE a.status
        END AS shown_status,
    ((NOT a.rejected) AND (((a.kind = 'activity'::text) AND (a.pass < r.passes)) OR (NOT (EXISTS ( SELECT
           FROM stepstore._attempt other
          WHERE ((other.run = a.run) AND (other.key = a.key) AND (NOT other.rejected) AND ((other.attempt > a.attempt) OR ((other.kind = 'activity'::text) AND (other.pass < r.passes))))
         OFFSET 0))))) AS is_final,
    a.run,
    a.input,
    a.result,
    a.checkpoint_id,
    a.inherited_from,
    a.session,
    a.started_at,
    a.ended_at,
    a.attempt,
    a.pass,
    a.step,
    a.write_sequence,
    a.rejected,
    a.delta_complete,
    a.key,
    a.kind,
    a.status,
    a.graph,
    a.node,
    a.path,
    a.checkpoint_ns,
    a.error,
    a.codec_context,
    a.usage,
    a.delta,
    a.graph_run,
    a.words,
    a.agent,
    a.details
   FROM (stepstore._attempt a
     JOIN stepstore._run r ON ((r.id = a.run)))
  WHERE (a.kind <> ALL (ARRAY['input'::text, 'resume'::text, 'carried'::text]));

CREATE TABLE stepstore._model_call (
    mark bigint NOT NULL,
    session bigint,
    called_at timestamp with time zone NOT NULL,
    input_tokens bigint,
    output_tokens bigint,
    cache_read_tokens bigint,
    cache_write_tokens bigint,
    cache_write_1h_tokens bigint,
    output_reasoning_tokens bigint,
    calls bigint,
    nonce integer NOT NULL,
    attempt integer,
    run uuid,
    failed boolean,
    key text COLLATE pg_catalog."C",
    graph text,
    node text,
    namespace text,
    model text,
    provider text,
    service_tier text,
    list_cost numeric,
    agent text,
    graph_run uuid,
    other_counts jsonb,
    tool_uses bigint,
    tool_list_cost numeric
);

CREATE TABLE stepstore._price_currency (
    code character varying(3)
);

ALTER TABLE ONLY stepstore._price_currency REPLICA IDENTITY FULL;

CREATE TABLE stepstore.model_prices (
    model text NOT NULL,
    input_per_million numeric NOT NULL,
    output_per_million numeric NOT NULL,
    cached_input_per_million numeric,
    cache_write_per_million numeric,
    cache_write_1h_per_million numeric,
    per_tool_use numeric
);

COMMENT ON COLUMN stepstore.model_prices.model IS 'The name as token_usage has it, perhaps followed by @ and a service tier.';

COMMENT ON COLUMN stepstore.model_prices.input_per_million IS 'The price of a million input tokens.';

COMMENT ON COLUMN stepstore.model_prices.output_per_million IS 'The price of a million output tokens.';

COMMENT ON COLUMN stepstore.model_prices.cached_input_per_million IS 'The price of a million cached input tokens. Null means input_per_million.';

COMMENT ON COLUMN stepstore.model_prices.cache_write_per_million IS 'The price of a million tokens written to a cache. Null means input_per_million.';

COMMENT ON COLUMN stepstore.model_prices.cache_write_1h_per_million IS 'The same for a cache that lasts an hour. Null means cache_write_per_million.';

COMMENT ON COLUMN stepstore.model_prices.per_tool_use IS 'The price of one use of a hosted tool, such as a web search. Null means its list price.';

CREATE VIEW stepstore._priced_call AS
 SELECT
        CASE
            WHEN (p.model IS NOT NULL) THEN ((((((((((c.input_tokens - COALESCE(c.cache_read_tokens, (0)::bigint)) - COALESCE(c.cache_write_tokens, (0)::bigint)))::numeric * p.input_per_million) + ((COALESCE(c.cache_read_tokens, (0)::bigint))::numeric * COALESCE(p.cached_input_per_million, p.input_per_million))) + (((COALESCE(c.cache_write_tokens, (0)::bigint) - COALESCE(c.cache_write_1h_tokens, (0)::bigint)))::numeric * COALESCE(p.cache_write_per_million, p.input_per_million))) + ((COALESCE(c.cache_write_1h_tokens, (0)::bigint))::numeric * COALESCE(p.cache_write_1h_per_million, p.cache_write_per_million, p.input_per_million))) + ((c.output_tokens)::numeric * p.output_per_million)) * 0.000001) +
            CASE
                WHEN (c.tool_uses IS NULL) THEN (0)::numeric
                WHEN (p.per_tool_use IS NOT NULL) THEN ((c.tool_uses)::numeric * p.per_tool_use)
                WHEN (NOT (EXISTS ( SELECT
                   FROM stepstore._price_currency
                  WHERE ((_price_currency.code)::text IS DISTINCT FROM 'USD'::text)))) THEN c.tool_list_cost
                ELSE NULL::numeric
            END)
            WHEN (NOT (EXISTS ( SELECT
               FROM stepstore._price_currency
              WHERE ((_price_currency.code)::text IS DISTINCT FROM 'USD'::text)))) THEN c.list_cost
            ELSE NULL::numeric
        END AS cost,
    (COALESCE(c.failed, false) OR (EXISTS ( SELECT
           FROM stepstore._attempt_status a
          WHERE ((a.run = c.run) AND (a.key >= c.key) AND (a.key < (c.key || ' '::text)) AND
                CASE
                    WHEN (a.attempt = c.attempt) THEN ((NOT a.is_final) OR (a.status = ANY (ARRAY['failed'::text, 'timed_out'::text, 'cancelled'::text])))
                    WHEN (c.attempt IS NULL) THEN ((c.failed IS NULL) AND (a.ended_at > c.called_at))
                    ELSE ((c.failed IS NULL) AND (a.attempt > c.attempt))
                END)))) AS lost,
    c.mark,
    c.session,
    c.called_at,
    c.input_tokens,
    c.output_tokens,
    c.cache_read_tokens,
    c.cache_write_tokens,
    c.cache_write_1h_tokens,
    c.output_reasoning_tokens,
    c.calls,
    c.nonce,
    c.attempt,
    c.run,
    c.failed,
    c.key,
    c.graph,
    c.node,
    c.namespace,
    c.model,
    c.provider,
    c.service_tier,
    c.list_cost,
    c.agent,
    c.graph_run,
    c.other_counts,
    c.tool_uses,
    c.tool_list_cost
   FROM ((stepstore._model_call c
     LEFT JOIN stepstore.model_prices tiered ON ((tiered.model = ((c.model || '@'::text) || c.service_tier))))
     LEFT JOIN stepstore.model_prices p ON ((p.model = COALESCE(tiered.model, c.model))));

CREATE VIEW stepstore._attempt_call AS
 SELECT a.run,
    a.key,
    a.attempt,
    c.mark,
    c.nonce,
    c.input_tokens,
    c.output_tokens,
    c.cost,
    a.session,
    a.checkpoint_ns
   FROM (stepstore._attempt a
     JOIN stepstore._priced_call c ON ((((c.session = a.session) AND (c.run = a.run)) AND (c.key =
        CASE
            WHEN (a.kind = 'activity'::text) THEN a.key
            ELSE split_part(a.key, chr(31), 1)
        END) AND (a.key >= c.key) AND (a.key < (c.key || ' '::text)))))
  WHERE COALESCE((a.attempt = c.attempt), ((a.ended_at >= c.called_at) AND (NOT (EXISTS ( SELECT
           FROM stepstore._attempt earlier
          WHERE ((earlier.run = c.run) AND (earlier.key >= c.key) AND (earlier.key < (c.key || ' '::text)) AND (earlier.ended_at >= c.called_at) AND (earlier.ended_at < a.ended_at)))))));

CREATE TABLE stepstore._blob (
    id uuid NOT NULL,
    base uuid,
    scope bigint NOT NULL,
    stored_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    size integer NOT NULL,
    version_number integer CONSTRAINT _blob_rank_not_null NOT NULL,
    format smallint NOT NULL,
    encoded boolean CONSTRAINT _blob_sealed_not_null NOT NULL,
    body bytea,
    object text,
    CONSTRAINT _blob_check CHECK (((body IS NULL) <> (object IS NULL)))
)
WITH (toast_tuple_target='8160');
ALTER TABLE ONLY stepstore._blob ALTER COLUMN body SET STORAGE EXTERNAL;

CREATE TABLE stepstore._blob_part (
    blob uuid NOT NULL,
    part uuid NOT NULL,
    "position" integer NOT NULL
);

CREATE VIEW stepstore._blob_dependency AS
 SELECT _blob.id AS blob,
    _blob.base
   FROM stepstore._blob
  WHERE (_blob.base IS NOT NULL)
UNION ALL
 SELECT _blob_part.blob,
    _blob_part.part AS base
   FROM stepstore._blob_part;

CREATE TABLE stepstore._call (
    run uuid NOT NULL,
    name uuid NOT NULL,
    blob uuid NOT NULL,
    session bigint,
    checkpoint text COLLATE pg_catalog."C"
);

CREATE TABLE stepstore._scope (
    id bigint NOT NULL,
    digest uuid NOT NULL,
    key_encoded boolean CONSTRAINT _scope_key_sealed_not_null NOT NULL,
    key bytea NOT NULL,
    namespace text NOT NULL,
    name text NOT NULL,
    exact_name bytea
);

CREATE VIEW stepstore._call_figures AS
 SELECT COALESCE(s.namespace, c.namespace) AS namespace,
    c.session,
    s.name AS session_id,
    c.graph,
    c.agent,
    c.node,
    c.provider,
    c.model,
    c.service_tier,
    c.called_at,
    (timezone('UTC'::text, c.called_at))::date AS day,
    COALESCE(c.calls, (1)::bigint) AS calls,
    COALESCE(c.input_tokens, (0)::bigint) AS input_tokens,
    COALESCE(c.cache_read_tokens, (0)::bigint) AS cached_input_tokens,
    COALESCE(c.cache_write_tokens, (0)::bigint) AS cache_write_tokens,
    COALESCE(c.output_tokens, (0)::bigint) AS output_tokens,
    COALESCE(c.output_reasoning_tokens, (0)::bigint) AS reasoning_tokens,
    COALESCE((c.input_tokens + c.output_tokens), (0)::bigint) AS total_tokens,
    c.cost,
        CASE
            WHEN (c.cost IS NULL) THEN COALESCE(c.calls, (1)::bigint)
            ELSE (0)::bigint
        END AS unpriced_calls,
        CASE
            WHEN c.lost THEN COALESCE(c.calls, (1)::bigint)
            ELSE (0)::bigint
        END AS lost_calls
   FROM (stepstore._priced_call c
     LEFT JOIN stepstore._scope s ON ((s.id = c.session)));

CREATE TABLE stepstore._call_lease (
    session bigint NOT NULL,
    name uuid NOT NULL,
    owner uuid NOT NULL,
    expires_at timestamp with time zone NOT NULL
);

CREATE TABLE stepstore._checkpoint (
    ref uuid NOT NULL,
    document uuid NOT NULL,
    run uuid,
    metadata_run uuid,
    session bigint NOT NULL,
    written_at timestamp with time zone NOT NULL,
    write_sequence integer,
    ancestors_needed integer NOT NULL,
    ns text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    parent_id text COLLATE pg_catalog."C",
    graph_run uuid
);

CREATE TABLE stepstore._checkpoint_value (
    checkpoint uuid NOT NULL,
    blob uuid NOT NULL
);

CREATE TABLE stepstore._checkpoint_write (
    checkpoint uuid NOT NULL,
    blob uuid NOT NULL,
    run uuid,
    session bigint NOT NULL,
    "position" bigint NOT NULL,
    write_sequence integer,
    graph_run uuid
);

ALTER TABLE stepstore._checkpoint_write ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME stepstore._checkpoint_write_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE TABLE stepstore._child_session (
    session bigint NOT NULL,
    parent uuid NOT NULL
);

CREATE TABLE stepstore._compatibility (
    oldest_revision text NOT NULL
);

CREATE TABLE stepstore._fence (
    run uuid NOT NULL,
    previous_run uuid,
    original_run uuid,
    task bigint NOT NULL,
    task_at timestamp with time zone,
    write_sequence integer NOT NULL
);

CREATE TABLE stepstore._message (
    run uuid NOT NULL,
    fingerprint bigint NOT NULL,
    identity bigint NOT NULL,
    id bigint,
    parent_call bigint,
    attempt integer NOT NULL,
    number integer NOT NULL,
    in_task boolean NOT NULL,
    is_linkable boolean DEFAULT false NOT NULL,
    text_complete boolean,
    key text NOT NULL COLLATE pg_catalog."C",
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
ALTER TABLE ONLY stepstore._message ALTER COLUMN name SET STATISTICS 0;
ALTER TABLE ONLY stepstore._message ALTER COLUMN text SET STATISTICS 0;

CREATE VIEW stepstore._final_message AS
 SELECT a.session,
    a.kind AS step_kind,
    (a.kind <> ALL (ARRAY['input'::text, 'carried'::text])) AS is_step,
    a.graph,
    a.node,
    a.step,
    a.path,
    a.checkpoint_ns,
    a.checkpoint_id,
    a.started_at,
    a.ended_at,
    COALESCE(m.text,
        CASE
            WHEN m.text_complete THEN ((a.delta #> (m.copy_path)::text[]) ->> 'content'::text)
            ELSE NULL::text
        END) AS shown_text,
    m.run,
    m.fingerprint,
    m.identity,
    m.id,
    m.parent_call,
    m.attempt,
    m.number,
    m.in_task,
    m.is_linkable,
    m.text_complete,
    m.key,
    m.kind,
    m.role,
    m.place,
    m.agent,
    m.state_key,
    m.copy_path,
    m.message_id,
    m.name,
    m.tool_call_id,
    m.text
   FROM stepstore._attempt a,
    LATERAL ( SELECT _message.run,
            _message.fingerprint,
            _message.identity,
            _message.id,
            _message.parent_call,
            _message.attempt,
            _message.number,
            _message.in_task,
            _message.is_linkable,
            _message.text_complete,
            _message.key,
            _message.kind,
            _message.role,
            _message.place,
            _message.agent,
            _message.state_key,
            _message.copy_path,
            _message.message_id,
            _message.name,
            _message.tool_call_id,
            _message.text
           FROM stepstore._message
          WHERE ((_message.run = a.run) AND (_message.key = a.key) AND (_message.attempt = a.attempt))
         OFFSET 0) m
  WHERE ((a.kind = ANY (ARRAY['input'::text, 'carried'::text])) OR ( SELECT _attempt_status.is_final
           FROM stepstore._attempt_status
          WHERE ((_attempt_status.run = a.run) AND (_attempt_status.key = a.key) AND (_attempt_status.attempt = a.attempt))));

CREATE TABLE stepstore._graph_read (
    id uuid NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    request bytea NOT NULL
);

CREATE TABLE stepstore._graph_run (
    id uuid NOT NULL,
    version uuid NOT NULL,
    workflow_run uuid,
    input uuid,
    output uuid,
    session bigint NOT NULL,
    "position" bigint NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    started_at timestamp with time zone,
    ended_at timestamp with time zone,
    stop_at timestamp with time zone,
    check_at timestamp with time zone,
    advanced_at timestamp with time zone,
    keep interval NOT NULL,
    losses integer DEFAULT 0 NOT NULL,
    has_turn boolean NOT NULL,
    is_asking boolean DEFAULT false NOT NULL,
    is_cleared boolean DEFAULT false NOT NULL,
    name text NOT NULL,
    graph text NOT NULL,
    method text NOT NULL,
    status text DEFAULT 'queued'::text NOT NULL,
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

ALTER TABLE stepstore._graph_run ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME stepstore._graph_run_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE VIEW stepstore._graph_run_summary AS
 SELECT r.session,
    r."position",
    s.namespace,
    s.name AS session_id,
    r.name AS graph_run_id,
    r.graph,
    r.status,
    r.error,
    r.created_at,
    r.started_at,
    r.ended_at,
    (COALESCE(r.started_at, r.ended_at, now()) - r.created_at) AS queue_time,
    (r.ended_at - r.started_at) AS duration,
    used.total_tokens,
    used.cost,
    r.workflow_id
   FROM ((stepstore._graph_run r
     JOIN stepstore._scope s ON ((s.id = r.session)))
     LEFT JOIN LATERAL ( SELECT (COALESCE(sum((_priced_call.input_tokens + _priced_call.output_tokens)), (0)::numeric))::bigint AS total_tokens,
            trim_scale(sum(_priced_call.cost)) AS cost
           FROM stepstore._priced_call
          WHERE (_priced_call.graph_run = r.id)) used ON (true))
  WHERE (r.method = 'run'::text);

CREATE TABLE stepstore._hold (
    session bigint NOT NULL,
    placed_at timestamp with time zone DEFAULT now() NOT NULL,
    reason text
);

CREATE TABLE stepstore._holder (
    id uuid NOT NULL,
    namespace text NOT NULL,
    kind text NOT NULL,
    name_digest uuid NOT NULL,
    name bytea,
    run_id text NOT NULL,
    schedule uuid,
    status text NOT NULL,
    closed_at timestamp with time zone,
    read_event bigint NOT NULL,
    read_event_stamp text,
    is_idle boolean DEFAULT false NOT NULL
);

CREATE TABLE stepstore._input_value (
    input uuid NOT NULL,
    blob uuid NOT NULL
);

CREATE TABLE stepstore._lease (
    name text NOT NULL,
    owner uuid NOT NULL,
    expires_at timestamp with time zone NOT NULL
);

CREATE TABLE stepstore._log (
    id uuid NOT NULL,
    started_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    ended_at timestamp with time zone,
    role text DEFAULT CURRENT_USER NOT NULL,
    action text NOT NULL,
    outcome text DEFAULT 'started'::text NOT NULL,
    details jsonb
);

CREATE TABLE stepstore._mark (
    holder uuid NOT NULL,
    blob uuid NOT NULL
);

CREATE TABLE stepstore._thread (
    session bigint NOT NULL,
    changed_at timestamp with time zone NOT NULL,
    run uuid,
    write_sequence integer,
    status text NOT NULL,
    next_nodes text[] NOT NULL,
    error text,
    early_ends jsonb
);

CREATE VIEW stepstore._may_be_waiting AS
 SELECT _thread.session
   FROM stepstore._thread
  WHERE (_thread.status = 'waiting'::text)
UNION ALL
 SELECT _attempt.session
   FROM stepstore._attempt
  WHERE ((_attempt.status = 'interrupted'::text) AND (_attempt.run = ANY (ARRAY( SELECT _run.id
           FROM stepstore._run
          WHERE (_run.due_at IS NOT NULL)
        UNION ALL
         SELECT _run.id
           FROM stepstore._run
          WHERE _run.left_question))));

CREATE TABLE stepstore._tool_call (
    run uuid NOT NULL,
    call bigint NOT NULL,
    duration interval,
    attempt integer NOT NULL,
    number integer NOT NULL,
    place integer NOT NULL,
    failed boolean,
    key text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    tool_call_id text,
    name text,
    arguments jsonb
);
ALTER TABLE ONLY stepstore._tool_call ALTER COLUMN arguments SET STATISTICS 0;

CREATE VIEW stepstore._may_have_failed_tool_call AS
 SELECT a.session
   FROM (stepstore._tool_call t
     JOIN stepstore._attempt a USING (run, key, attempt))
  WHERE t.failed;

CREATE TABLE stepstore._memory (
    id uuid NOT NULL,
    created_at timestamp with time zone NOT NULL,
    updated_at timestamp with time zone NOT NULL,
    expires_at timestamp with time zone,
    ttl interval,
    vector_count integer NOT NULL,
    path_digest bytea NOT NULL,
    namespace text NOT NULL,
    path text[] NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL,
    body bytea NOT NULL,
    plain_copy jsonb,
    encoded_vectors bytea
);
ALTER TABLE ONLY stepstore._memory ALTER COLUMN path SET STATISTICS 0;
ALTER TABLE ONLY stepstore._memory ALTER COLUMN key SET STATISTICS 0;
ALTER TABLE ONLY stepstore._memory ALTER COLUMN body SET STATISTICS 0;
ALTER TABLE ONLY stepstore._memory ALTER COLUMN plain_copy SET STATISTICS 0;

CREATE TABLE stepstore._memory_vector (
    memory uuid NOT NULL,
    "position" integer NOT NULL,
    dims integer NOT NULL,
    embedding real[] NOT NULL
)
WITH (toast_tuple_target='8160');
ALTER TABLE ONLY stepstore._memory_vector ALTER COLUMN embedding SET STATISTICS 0;
ALTER TABLE ONLY stepstore._memory_vector ALTER COLUMN embedding SET STORAGE EXTERNAL;

CREATE TABLE stepstore._memory_writer (
    memory uuid NOT NULL,
    writer uuid NOT NULL,
    session bigint
);

CREATE TABLE stepstore._session (
    id bigint NOT NULL,
    active_at timestamp with time zone NOT NULL,
    loaded_at timestamp with time zone,
    cleared_at timestamp with time zone,
    namespace text NOT NULL,
    labels jsonb DEFAULT '{}'::jsonb NOT NULL,
    label_sources jsonb DEFAULT '{}'::jsonb NOT NULL,
    unread_before timestamp with time zone,
    needs_backfill boolean DEFAULT false NOT NULL,
    participants jsonb DEFAULT '[]'::jsonb NOT NULL,
    changed_at timestamp with time zone
);

CREATE VIEW stepstore._mention AS
 SELECT own.id AS session,
    m.run,
    m.key,
    m.attempt,
    m.number,
    m.kind,
    m.role,
    m.fingerprint,
    m.identity,
    m.place,
    m.agent,
    m.parent_call,
    m.state_key,
    m.copy_path,
    m.shown_text,
    m.text_complete,
    m.message_id,
    m.name,
    m.tool_call_id,
    m.step_kind,
    m.is_step,
    m.graph,
    m.node,
    m.step,
    m.checkpoint_ns,
    m.checkpoint_id,
    m.started_at,
    m.ended_at,
    m.is_version,
    m.rank,
    m.placed_at,
    m.turn,
    m.first_turn,
    m.is_shown,
    m.edited,
    m.shown_key,
    m.first_run,
    m.first_key,
    m.first_is_step,
    m.first_graph,
    m.first_node,
    m.first_step,
    m.first_ns,
    m.first_agent,
    m.first_parent_call,
    m.first_started_at,
    m.created_at,
    m."position",
    m.parent_tool_call_id
   FROM stepstore._session own,
    LATERAL ( WITH placed AS (
                 SELECT _final_message.run,
                    _final_message.key,
                    _final_message.attempt,
                    _final_message.number,
                    _final_message.kind,
                    _final_message.role,
                    _final_message.fingerprint,
                    _final_message.identity,
                    _final_message.place,
                    _final_message.agent,
                    _final_message.parent_call,
                    _final_message.state_key,
                    _final_message.copy_path,
                    _final_message.shown_text,
                    _final_message.text_complete,
                    _final_message.message_id,
                    _final_message.name,
                    _final_message.tool_call_id,
                    _final_message.step_kind,
                    _final_message.is_step,
                    _final_message.graph,
                    _final_message.node,
                    _final_message.step,
                    _final_message.checkpoint_ns,
                    _final_message.checkpoint_id,
                    _final_message.started_at,
                    _final_message.ended_at,
                    (_final_message.kind = ANY (ARRAY['said'::text, 'seen'::text])) AS is_version,
                    dense_rank() OVER superstep AS rank,
                    max(_final_message.ended_at) OVER superstep AS placed_at
                   FROM stepstore._final_message
                  WHERE (_final_message.session = own.id)
                  WINDOW superstep AS (PARTITION BY _final_message.run, COALESCE((_final_message.checkpoint_id)::text, _final_message.key) ORDER BY
                        CASE
                            WHEN _final_message.in_task THEN 1
                            WHEN ((_final_message.path IS NULL) AND (_final_message.step_kind = ANY (ARRAY['input'::text, 'carried'::text, 'update'::text]))) THEN 0
                            ELSE 2
                        END, _final_message.path NULLS FIRST, (_final_message.is_step AND (_final_message.step_kind <> 'update'::text)), (_final_message.node COLLATE "C"), _final_message.started_at, _final_message.key)
                ), ordered AS (
                 SELECT placed.run,
                    placed.key,
                    placed.attempt,
                    placed.number,
                    placed.kind,
                    placed.role,
                    placed.fingerprint,
                    placed.identity,
                    placed.place,
                    placed.agent,
                    placed.parent_call,
                    placed.state_key,
                    placed.copy_path,
                    placed.shown_text,
                    placed.text_complete,
                    placed.message_id,
                    placed.name,
                    placed.tool_call_id,
                    placed.step_kind,
                    placed.is_step,
                    placed.graph,
                    placed.node,
                    placed.step,
                    placed.checkpoint_ns,
                    placed.checkpoint_id,
                    placed.started_at,
                    placed.ended_at,
                    placed.is_version,
                    placed.rank,
                    placed.placed_at,
                    row_number() OVER (ORDER BY placed.placed_at, placed.checkpoint_id, placed.rank, placed.run, placed.key, placed.number) AS turn
                   FROM placed
                ), grouped AS (
                 SELECT ordered.run,
                    ordered.key,
                    ordered.attempt,
                    ordered.number,
                    ordered.kind,
                    ordered.role,
                    ordered.fingerprint,
                    ordered.identity,
                    ordered.place,
                    ordered.agent,
                    ordered.parent_call,
                    ordered.state_key,
                    ordered.copy_path,
                    ordered.shown_text,
                    ordered.text_complete,
                    ordered.message_id,
                    ordered.name,
                    ordered.tool_call_id,
                    ordered.step_kind,
                    ordered.is_step,
                    ordered.graph,
                    ordered.node,
                    ordered.step,
                    ordered.checkpoint_ns,
                    ordered.checkpoint_id,
                    ordered.started_at,
                    ordered.ended_at,
                    ordered.is_version,
                    ordered.rank,
                    ordered.placed_at,
                    ordered.turn,
                    min(ordered.turn) FILTER (WHERE ordered.is_version) OVER same AS first_turn,
                    (ordered.turn = max(ordered.turn) FILTER (WHERE ordered.is_version) OVER same) AS is_shown,
                    (bool_or((ordered.kind = 'ran'::text)) OVER same OR (ordered.fingerprint <> first_value(ordered.fingerprint) OVER same)) AS edited,
                        CASE
                            WHEN bool_or(((ordered.state_key = 'messages'::text) AND (ordered.kind <> 'ran'::text))) OVER same THEN 'messages'::text
                            ELSE first_value(ordered.state_key) OVER same
                        END AS shown_key,
                    first_value(ordered.run) OVER same AS first_run,
                    first_value(ordered.key) OVER same AS first_key,
                    first_value(ordered.is_step) OVER same AS first_is_step,
                    first_value(ordered.graph) OVER same AS first_graph,
                    first_value(ordered.node) OVER same AS first_node,
                    first_value(ordered.step) OVER same AS first_step,
                    first_value(ordered.checkpoint_ns) OVER same AS first_ns,
                    first_value(ordered.agent) OVER same AS first_agent,
                    first_value(ordered.parent_call) OVER same AS first_parent_call,
                    first_value(ordered.started_at) OVER same AS first_started_at,
                    first_value(ordered.ended_at) OVER same AS created_at
                   FROM ordered
                  WINDOW same AS (PARTITION BY ordered.identity ORDER BY (NOT ordered.is_version), ordered.turn ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
                )
         SELECT grouped.run,
            grouped.key,
            grouped.attempt,
            grouped.number,
            grouped.kind,
            grouped.role,
            grouped.fingerprint,
            grouped.identity,
            grouped.place,
            grouped.agent,
            grouped.parent_call,
            grouped.state_key,
            grouped.copy_path,
            grouped.shown_text,
            grouped.text_complete,
            grouped.message_id,
            grouped.name,
            grouped.tool_call_id,
            grouped.step_kind,
            grouped.is_step,
            grouped.graph,
            grouped.node,
            grouped.step,
            grouped.checkpoint_ns,
            grouped.checkpoint_id,
            grouped.started_at,
            grouped.ended_at,
            grouped.is_version,
            grouped.rank,
            grouped.placed_at,
            grouped.turn,
            grouped.first_turn,
            grouped.is_shown,
            grouped.edited,
            grouped.shown_key,
            grouped.first_run,
            grouped.first_key,
            grouped.first_is_step,
            grouped.first_graph,
            grouped.first_node,
            grouped.first_step,
            grouped.first_ns,
            grouped.first_agent,
            grouped.first_parent_call,
            grouped.first_started_at,
            grouped.created_at,
            dense_rank() OVER (ORDER BY grouped.first_turn) AS "position",
                CASE
                    WHEN (grouped.first_parent_call IS NOT NULL) THEN (( SELECT jsonb_object_agg(t.call, t.tool_call_id) AS jsonb_object_agg
                       FROM (stepstore._attempt a
                         JOIN stepstore._tool_call t USING (run, key, attempt))
                      WHERE ((a.session = own.id) AND (t.kind = 'call'::text))) ->> (grouped.first_parent_call)::text)
                    ELSE NULL::text
                END AS parent_tool_call_id
           FROM grouped
          WHERE (grouped.first_turn IS NOT NULL)) m;

CREATE TABLE stepstore._namespace (
    name text NOT NULL,
    in_temporal boolean NOT NULL,
    has_codec boolean NOT NULL,
    restricts_copy boolean NOT NULL,
    identities text[] DEFAULT '{}'::text[] NOT NULL,
    backfilled_at timestamp with time zone,
    compared_at timestamp with time zone,
    visitors text[] DEFAULT '{}'::text[] NOT NULL,
    on_cloud boolean DEFAULT false NOT NULL,
    has_export boolean,
    unused text[] DEFAULT '{}'::text[] NOT NULL
);

CREATE VIEW stepstore._passed_on_failure AS
 SELECT run,
    key,
    attempt
   FROM stepstore._attempt a
  WHERE (EXISTS ( SELECT
           FROM stepstore._attempt inside
          WHERE ((inside.session = a.session) AND (inside.status = ANY (ARRAY['failed'::text, 'timed_out'::text])) AND (NOT inside.rejected) AND ((inside.ended_at >= a.started_at) AND (inside.ended_at <= a.ended_at)) AND (starts_with((inside.checkpoint_ns || ':'::text), (concat_ws('|'::text, a.checkpoint_ns, a.node) || ':'::text)) OR (((a.kind = 'activity'::text) AND (inside.kind = 'graph'::text)) AND ((a.run = inside.run) AND (a.error = inside.error))) OR ((inside.checkpoint_id = a.checkpoint_id) AND (inside.graph = a.node) AND (inside.node <> inside.graph) AND (inside.path IS NOT NULL) AND (a.path IS NULL))))));

CREATE VIEW stepstore._node_run AS
 SELECT session,
    graph,
    agent,
    node,
    started_at,
    (attempt - 1) AS retries,
    EXTRACT(epoch FROM (ended_at - started_at)) AS seconds,
    (((status = ANY (ARRAY['failed'::text, 'timed_out'::text])) AND (NOT (EXISTS ( SELECT
           FROM stepstore._passed_on_failure
          WHERE ((_passed_on_failure.run = a.run) AND (_passed_on_failure.key = a.key) AND (_passed_on_failure.attempt = a.attempt))
         OFFSET 0)))))::integer AS failures
   FROM stepstore._attempt_status a
  WHERE (is_final AND (inherited_from IS NULL) AND (status <> 'running'::text) AND (kind <> ALL (ARRAY['cached'::text, 'update'::text])));

CREATE TABLE stepstore._object (
    url text NOT NULL,
    scope bigint NOT NULL,
    size integer NOT NULL,
    noted_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    in_s3 boolean GENERATED ALWAYS AS (starts_with(url, 's3://'::text)) STORED
);

CREATE VIEW stepstore._open_question AS
 SELECT session,
    run,
    key,
    attempt,
    started_at
   FROM stepstore._attempt_status asked
  WHERE (is_final AND (status = 'interrupted'::text) AND (NOT (EXISTS ( SELECT
           FROM stepstore._attempt later
          WHERE ((later.session = asked.session) AND (later.started_at > asked.started_at) AND (later.kind <> 'carried'::text) AND ((later.kind <> 'update'::text) OR (later.node = asked.node)) AND ((later.checkpoint_id IS DISTINCT FROM asked.checkpoint_id) OR (NOT ((later.node IS DISTINCT FROM asked.node) OR (later.path IS DISTINCT FROM asked.path)))))))));

CREATE TABLE stepstore._other_store (
    session bigint NOT NULL,
    class_name text NOT NULL
);

CREATE TABLE stepstore._piece (
    object text NOT NULL,
    start integer NOT NULL,
    data bytea NOT NULL
);
ALTER TABLE ONLY stepstore._piece ALTER COLUMN data SET STORAGE EXTERNAL;

CREATE TABLE stepstore._stream (
    id uuid NOT NULL,
    run uuid,
    session bigint NOT NULL,
    keep interval NOT NULL,
    length integer DEFAULT 0 NOT NULL
);

CREATE TABLE stepstore._stream_batch (
    stream uuid NOT NULL,
    blob uuid NOT NULL,
    "position" integer NOT NULL,
    id uuid
);

CREATE VIEW stepstore._pin AS
 SELECT _attempt.input AS blob,
    _attempt.session
   FROM stepstore._attempt
  WHERE (_attempt.input IS NOT NULL)
UNION ALL
 SELECT _attempt.result AS blob,
    _attempt.session
   FROM stepstore._attempt
  WHERE (_attempt.result IS NOT NULL)
UNION ALL
 SELECT _attempt.details AS blob,
    _attempt.session
   FROM stepstore._attempt
  WHERE (_attempt.details IS NOT NULL)
UNION ALL
 SELECT v.blob,
    a.session
   FROM (stepstore._input_value v
     JOIN stepstore._attempt a ON ((a.input = v.input)))
UNION ALL
 SELECT b.blob,
    s.session
   FROM (stepstore._stream_batch b
     JOIN stepstore._stream s ON ((s.id = b.stream)))
UNION ALL
 SELECT _graph_run.input AS blob,
    _graph_run.session
   FROM stepstore._graph_run
  WHERE (_graph_run.input IS NOT NULL)
UNION ALL
 SELECT _graph_run.output AS blob,
    _graph_run.session
   FROM stepstore._graph_run
  WHERE (_graph_run.output IS NOT NULL)
UNION ALL
 SELECT _checkpoint.document AS blob,
    _checkpoint.session
   FROM stepstore._checkpoint
UNION ALL
 SELECT v.blob,
    c.session
   FROM (stepstore._checkpoint_value v
     JOIN stepstore._checkpoint c ON ((c.ref = v.checkpoint)))
UNION ALL
 SELECT _checkpoint_write.blob,
    _checkpoint_write.session
   FROM stepstore._checkpoint_write
UNION ALL
 SELECT _call.blob,
    _call.session
   FROM stepstore._call
  WHERE (_call.session IS NOT NULL)
UNION ALL
 SELECT c.blob,
    r.session
   FROM (stepstore._call c
     JOIN stepstore._run r ON ((r.id = c.run)))
  WHERE (c.session IS NULL);

CREATE TABLE stepstore._pruned_label (
    session bigint NOT NULL,
    labels jsonb NOT NULL,
    label_sources jsonb NOT NULL,
    participants jsonb DEFAULT '[]'::jsonb NOT NULL
);

CREATE TABLE stepstore._pruned_workflow (
    session bigint NOT NULL,
    workflow bigint NOT NULL
);

CREATE VIEW stepstore._run_summary AS
 SELECT r.id,
    w.namespace,
    s.name AS session_id,
    w.name AS workflow_id,
        CASE
            WHEN (r.workflow IS NOT NULL) THEN (r.id)::text
            ELSE NULL::text
        END AS run_id,
    r.workflow_type,
    r.status,
    r.started_at,
    r.closed_at,
    ( SELECT count(*) AS count
           FROM stepstore._attempt_status a
          WHERE ((a.run = r.id) AND a.is_final AND (a.inherited_from IS NULL))) AS steps,
    r.reconciled_at,
    r.reconciled_event AS reconciled_event_id,
        CASE
            WHEN (r.due_at IS NOT NULL) THEN GREATEST((now() - r.due_at), '00:00:00'::interval)
            ELSE NULL::interval
        END AS reconcile_lag,
    ((r.due_at IS NULL) AND (r.status <> 'unknown'::text)) AS history_complete,
    r.only_loaded,
    r.error
   FROM ((stepstore._run r
     JOIN stepstore._scope w ON ((w.id = r.workflow)))
     JOIN stepstore._scope s ON ((s.id = r.session)));

CREATE VIEW stepstore._scope_owner AS
 SELECT w.id,
    w.namespace,
    served.name AS session_id,
    w.name AS scope,
    served.id AS session
   FROM ((stepstore._scope served
     JOIN stepstore._run r ON ((r.session = served.id)))
     JOIN stepstore._scope w ON ((w.id = r.workflow)))
  WHERE (r.id = ( SELECT _run.id
           FROM stepstore._run
          WHERE (_run.workflow = r.workflow)
          ORDER BY _run.started_at, _run.id
         LIMIT 1))
UNION ALL
 SELECT s.id,
    s.namespace,
    s.name AS session_id,
    s.name AS scope,
    s.id AS session
   FROM stepstore._scope s
  WHERE (NOT (EXISTS ( SELECT
           FROM stepstore._run
          WHERE (_run.workflow = s.id))));

CREATE TABLE stepstore._session_reader (
    session uuid NOT NULL,
    workflow bigint NOT NULL
);

CREATE VIEW stepstore._session_run AS
 SELECT _run.session,
    _run.id AS run
   FROM stepstore._run
  WHERE (NOT _run.only_loaded)
UNION
 SELECT _attempt.session,
    _attempt.run
   FROM stepstore._attempt
UNION
 SELECT _checkpoint.session,
    _checkpoint.run
   FROM stepstore._checkpoint
  WHERE (_checkpoint.run IS NOT NULL);

CREATE VIEW stepstore._session_summary AS
 SELECT s.id,
    s.digest,
    own.active_at,
    own.loaded_at,
    s.exact_name,
    s.namespace,
    s.name AS session_id,
        CASE
            WHEN ((t.status = 'running'::text) AND graph.is_latest AND (t.changed_at < (now() - '00:05:00'::interval))) THEN 'unknown'::text
            WHEN ((t.status <> 'idle'::text) AND graph.is_latest) THEN t.status
            WHEN ((r.last_status = ANY (ARRAY['failed'::text, 'cancelled'::text, 'terminated'::text, 'timed_out'::text])) AND (NOT r.open)) THEN r.last_status
            WHEN ((t.status = 'waiting'::text) AND (NOT (r.open AND COALESCE(a.running, false)))) THEN 'waiting'::text
            WHEN (a.interrupted AND (EXISTS ( SELECT
               FROM (stepstore._open_question asked
                 JOIN stepstore._run asker ON ((asker.id = asked.run)))
              WHERE ((asked.session = s.id) AND ((asker.due_at IS NOT NULL) OR asker.left_question) AND ((t.session IS NULL) OR ((asked.started_at > t.changed_at) AND (NOT (EXISTS ( SELECT
                       FROM stepstore._fence
                      WHERE (_fence.run = asked.run)))))))))) THEN 'waiting'::text
            WHEN r.open THEN 'running'::text
            ELSE COALESCE(r.last_status, 'idle'::text)
        END AS status,
        CASE
            WHEN ((t.status <> 'idle'::text) AND graph.is_latest) THEN t.error
            ELSE r.last_error
        END AS error,
    COALESCE(t.next_nodes, '{}'::text[]) AS next_nodes,
    COALESCE(a.graphs, '{}'::text[]) AS graphs,
    COALESCE(LEAST(a.first_at, c.first_at, r.first_at), own.active_at) AS started_at,
    COALESCE(GREATEST(a.last_at, c.last_at, r.last_at), own.active_at) AS last_active_at,
    r.runs,
    a.steps,
    a.failed_steps,
    c.checkpoints,
    c.forks,
    (EXISTS ( SELECT
           FROM stepstore._hold
          WHERE (_hold.session = s.id))) AS held,
    own.labels
   FROM ((stepstore._session own
     JOIN stepstore._scope s ON ((s.id = own.id)))
     LEFT JOIN stepstore._thread t ON ((t.session = own.id))),
    LATERAL ( SELECT ARRAY( SELECT _session_run.run
                   FROM stepstore._session_run
                  WHERE (_session_run.session = s.id)) AS runs
         OFFSET 0) served,
    LATERAL ( SELECT count(*) AS steps,
            count(*) FILTER (WHERE ((a_1.status = ANY (ARRAY['failed'::text, 'timed_out'::text])) AND (NOT (EXISTS ( SELECT
                   FROM stepstore._passed_on_failure
                  WHERE ((_passed_on_failure.run = a_1.run) AND (_passed_on_failure.key = a_1.key) AND (_passed_on_failure.attempt = a_1.attempt))
                 OFFSET 0))))) AS failed_steps,
            bool_or((a_1.status = 'interrupted'::text)) AS interrupted,
            bool_or((a_1.status = 'running'::text)) AS running,
            array_agg(DISTINCT a_1.graph) FILTER (WHERE (a_1.graph IS NOT NULL)) AS graphs,
            min(a_1.started_at) AS first_at,
            max(COALESCE(a_1.ended_at, a_1.started_at)) AS last_at
           FROM stepstore._attempt_status a_1
          WHERE ((a_1.session = s.id) AND (a_1.joined_run = ANY (served.runs)) AND a_1.is_final AND (a_1.inherited_from IS NULL))) a,
    LATERAL ( SELECT count(*) AS checkpoints,
            (count(*) - count(DISTINCT ROW(_checkpoint.ns, _checkpoint.parent_id))) AS forks,
            min(_checkpoint.written_at) AS first_at,
            max(_checkpoint.written_at) AS last_at
           FROM stepstore._checkpoint
          WHERE (_checkpoint.session = s.id)) c,
    LATERAL ( SELECT count(*) AS runs,
            (COALESCE(bool_or((_run.status = 'running'::text)), false) OR (EXISTS ( SELECT
                   FROM stepstore._graph_run
                  WHERE ((_graph_run.session = s.id) AND (_graph_run.ended_at IS NULL))))) AS open,
            (array_agg(_run.status ORDER BY _run.closed_at DESC))[1] AS last_status,
            (array_agg(_run.error ORDER BY _run.closed_at DESC, _run.error))[1] AS last_error,
            max(_run.started_at) AS newest_at,
            min(_run.started_at) AS first_at,
            max(COALESCE(_run.closed_at, _run.started_at)) AS last_at
           FROM stepstore._run
          WHERE ((_run.id = ANY (served.runs)) AND (_run.workflow IS NOT NULL))) r,
    LATERAL ( SELECT ((NOT r.open) AND ((r.runs = 0) OR ((t.run IS NULL) AND (t.changed_at > r.newest_at)))) AS is_latest) graph;

CREATE TABLE stepstore._sign_out (
    id uuid NOT NULL,
    expires_at timestamp with time zone NOT NULL
);

CREATE VIEW stepstore._sized_blob AS
 SELECT b.id,
    b.scope,
    b.size,
    b.stored_at,
    o.in_s3,
    COALESCE(octet_length(b.body), o.size) AS stored_size
   FROM (stepstore._blob b
     LEFT JOIN stepstore._object o ON ((o.url = b.object)));

CREATE TABLE stepstore._stepless_run (
    id uuid NOT NULL,
    seen_at timestamp with time zone DEFAULT now() NOT NULL,
    closed boolean NOT NULL
);

CREATE TABLE stepstore._stepstore_version (
    version_num character varying(32) NOT NULL
);

CREATE TABLE stepstore._store (
    id text NOT NULL
);

CREATE TABLE stepstore._task_fence (
    run uuid NOT NULL,
    task uuid NOT NULL,
    started_at timestamp with time zone NOT NULL
);

CREATE TABLE stepstore._tombstone (
    digest uuid NOT NULL,
    removed_at timestamp with time zone NOT NULL
);

CREATE TABLE stepstore._trash (
    url text NOT NULL,
    size integer NOT NULL,
    keep_until timestamp with time zone
);

CREATE TABLE stepstore._unneeded (
    blob uuid NOT NULL,
    stored_at timestamp with time zone NOT NULL,
    found_at timestamp with time zone NOT NULL
);

CREATE VIEW stepstore.attempts AS
 SELECT s.namespace,
    s.name AS session_id,
    w.name AS workflow_id,
    a.run_id,
    (split_part(a.key, chr(31), 1) COLLATE "default") AS activity_id,
    a.graph,
    a.node,
    a.attempt,
    a.is_final,
    a.shown_status AS status,
    a.started_at,
    a.ended_at,
    (a.ended_at - a.started_at) AS duration,
    a.error,
    (COALESCE(( SELECT sum((((u.value ->> 'in'::text))::bigint + ((u.value ->> 'out'::text))::bigint)) AS sum
           FROM jsonb_array_elements(a.usage) u(value)), ( SELECT sum((c.input_tokens + c.output_tokens)) AS sum
           FROM stepstore._attempt_call c
          WHERE ((c.run = a.run) AND (c.key = a.key) AND (c.attempt = a.attempt)))))::bigint AS tokens
   FROM ((stepstore._attempt_status a
     JOIN stepstore._scope s ON ((s.id = a.session)))
     LEFT JOIN stepstore._scope w ON ((w.id = a.workflow)))
  WHERE (a.inherited_from IS NULL);

COMMENT ON COLUMN stepstore.attempts.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.attempts.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.attempts.workflow_id IS 'The Temporal workflow id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.attempts.run_id IS 'The Temporal run id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.attempts.activity_id IS 'The Temporal activity id; for other kinds of step, the LangGraph task id.';

COMMENT ON COLUMN stepstore.attempts.graph IS 'The graph or entrypoint; for an ordinary activity, the workflow type.';

COMMENT ON COLUMN stepstore.attempts.node IS 'The node or task; for an ordinary activity, its type.';

COMMENT ON COLUMN stepstore.attempts.attempt IS 'The attempt, counted from 1.';

COMMENT ON COLUMN stepstore.attempts.is_final IS 'True for the attempt that the steps view shows.';

COMMENT ON COLUMN stepstore.attempts.status IS 'running, reported, completed, interrupted, failed, timed_out or cancelled.';

COMMENT ON COLUMN stepstore.attempts.started_at IS 'When it started.';

COMMENT ON COLUMN stepstore.attempts.ended_at IS 'When it ended. Null until then.';

COMMENT ON COLUMN stepstore.attempts.duration IS 'ended_at minus started_at.';

COMMENT ON COLUMN stepstore.attempts.error IS 'The type and message of its error; only the type where delta is off or redacted.';

COMMENT ON COLUMN stepstore.attempts.tokens IS 'The input and output tokens of its model calls.';

CREATE VIEW stepstore.graph_runs AS
 SELECT namespace,
    session_id,
    graph_run_id,
    graph,
    status,
    error,
    created_at,
    started_at,
    ended_at,
    queue_time,
    duration,
    total_tokens,
    cost,
    workflow_id
   FROM stepstore._graph_run_summary;

COMMENT ON COLUMN stepstore.graph_runs.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.graph_runs.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.graph_runs.graph_run_id IS 'The run_id of its config, or else a random one. It is unique in its session.';

COMMENT ON COLUMN stepstore.graph_runs.graph IS 'The name of the graph.';

COMMENT ON COLUMN stepstore.graph_runs.status IS 'queued, running, completed, interrupted (it waits for an answer), failed, cancelled, rolled_back, or terminated if its workflow closed first.';

COMMENT ON COLUMN stepstore.graph_runs.error IS 'Why it failed. Only the type where delta is off or redacted.';

COMMENT ON COLUMN stepstore.graph_runs.created_at IS 'When it was called.';

COMMENT ON COLUMN stepstore.graph_runs.started_at IS 'When a worker took it. Null until then.';

COMMENT ON COLUMN stepstore.graph_runs.ended_at IS 'When it ended. Null until then.';

COMMENT ON COLUMN stepstore.graph_runs.queue_time IS 'How long it waited for its turn and for a worker, or has so far.';

COMMENT ON COLUMN stepstore.graph_runs.duration IS 'ended_at minus started_at.';

COMMENT ON COLUMN stepstore.graph_runs.total_tokens IS 'The input and output tokens of its model calls.';

COMMENT ON COLUMN stepstore.graph_runs.cost IS 'The cost of those of its model calls that have a price.';

COMMENT ON COLUMN stepstore.graph_runs.workflow_id IS 'The Temporal workflow id that runs it.';

CREATE VIEW stepstore.inputs AS
 SELECT s.namespace,
    s.name AS session_id,
    a.kind,
    a.delta AS value,
    a.delta_complete AS value_complete,
    a.started_at AS created_at,
        CASE
            WHEN (r.workflow IS NOT NULL) THEN (a.run)::text
            ELSE NULL::text
        END AS run_id,
    (a.checkpoint_id)::text AS checkpoint_id
   FROM ((stepstore._attempt a
     JOIN stepstore._scope s ON ((s.id = a.session)))
     JOIN stepstore._run r ON ((r.id = a.run)))
  WHERE ((a.kind = ANY (ARRAY['input'::text, 'resume'::text])) AND ((a.delta IS NOT NULL) OR (a.input IS NOT NULL) OR (a.result IS NOT NULL)));

COMMENT ON COLUMN stepstore.inputs.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.inputs.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.inputs.kind IS 'input or resume.';

COMMENT ON COLUMN stepstore.inputs.value IS 'A copy of the value, like a delta.';

COMMENT ON COLUMN stepstore.inputs.value_complete IS 'False where value was cut, cleaned, redacted or turned off.';

COMMENT ON COLUMN stepstore.inputs.created_at IS 'When the graph was given it.';

COMMENT ON COLUMN stepstore.inputs.run_id IS 'The Temporal run id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.inputs.checkpoint_id IS 'The checkpoint that it made or resumed.';

CREATE VIEW stepstore.messages AS
 SELECT s.namespace,
    s.name AS session_id,
    m."position",
    m.role,
    m.shown_text AS text,
    COALESCE(m.text_complete, false) AS text_complete,
    m.message_id,
    m.name,
    m.tool_call_id,
    m.edited,
    m.created_at,
    ( SELECT (_run.id)::text AS id
           FROM stepstore._run
          WHERE ((_run.id = m.first_run) AND (_run.workflow IS NOT NULL))) AS run_id,
    (
        CASE
            WHEN m.first_is_step THEN split_part(m.first_key, chr(31), 1)
            ELSE NULL::text
        END COLLATE "default") AS activity_id,
    m.first_graph AS graph,
    m.first_node AS node,
        CASE
            WHEN m.first_is_step THEN m.first_step
            ELSE NULL::integer
        END AS step,
    COALESCE(m.first_ns, ''::text) AS checkpoint_ns,
    m.shown_key AS state_key,
    m.first_agent AS agent,
    m.parent_tool_call_id
   FROM stepstore._scope s,
    LATERAL ( SELECT _mention.session,
            _mention.run,
            _mention.key,
            _mention.attempt,
            _mention.number,
            _mention.kind,
            _mention.role,
            _mention.fingerprint,
            _mention.identity,
            _mention.place,
            _mention.agent,
            _mention.parent_call,
            _mention.state_key,
            _mention.copy_path,
            _mention.shown_text,
            _mention.text_complete,
            _mention.message_id,
            _mention.name,
            _mention.tool_call_id,
            _mention.step_kind,
            _mention.is_step,
            _mention.graph,
            _mention.node,
            _mention.step,
            _mention.checkpoint_ns,
            _mention.checkpoint_id,
            _mention.started_at,
            _mention.ended_at,
            _mention.is_version,
            _mention.rank,
            _mention.placed_at,
            _mention.turn,
            _mention.first_turn,
            _mention.is_shown,
            _mention.edited,
            _mention.shown_key,
            _mention.first_run,
            _mention.first_key,
            _mention.first_is_step,
            _mention.first_graph,
            _mention.first_node,
            _mention.first_step,
            _mention.first_ns,
            _mention.first_agent,
            _mention.first_parent_call,
            _mention.first_started_at,
            _mention.created_at,
            _mention."position",
            _mention.parent_tool_call_id
           FROM stepstore._mention
          WHERE ((_mention.session = s.id) AND _mention.is_shown)
         OFFSET 0) m;

COMMENT ON COLUMN stepstore.messages.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.messages.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.messages."position" IS 'Its place in the session, from 1.';

COMMENT ON COLUMN stepstore.messages.role IS 'system, user, assistant or tool.';

COMMENT ON COLUMN stepstore.messages.text IS 'A copy of its text. Null where delta is off.';

COMMENT ON COLUMN stepstore.messages.text_complete IS 'False where text was cut, cleaned, redacted or turned off.';

COMMENT ON COLUMN stepstore.messages.message_id IS 'Its own id, if it had one.';

COMMENT ON COLUMN stepstore.messages.name IS 'The tool or agent that it names as its author.';

COMMENT ON COLUMN stepstore.messages.tool_call_id IS 'The call that it answers.';

COMMENT ON COLUMN stepstore.messages.edited IS 'True if it came again with its id and other content, which is shown, or if one of its calls ran with other arguments.';

COMMENT ON COLUMN stepstore.messages.created_at IS 'When its step ended, or when the graph was given it.';

COMMENT ON COLUMN stepstore.messages.run_id IS 'The Temporal run id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.messages.activity_id IS 'With run_id, the step that added it. Null for an input.';

COMMENT ON COLUMN stepstore.messages.graph IS 'The graph or entrypoint.';

COMMENT ON COLUMN stepstore.messages.node IS 'The node or task that added it. Null for an input.';

COMMENT ON COLUMN stepstore.messages.step IS 'The LangGraph superstep. Null for an input.';

COMMENT ON COLUMN stepstore.messages.checkpoint_ns IS 'The subgraph that it first appeared in. Empty for the root graph.';

COMMENT ON COLUMN stepstore.messages.state_key IS 'The key of the state that holds it. Where delta is off, only messages is shown.';

COMMENT ON COLUMN stepstore.messages.agent IS 'The subgraph or subagent that it first appeared in. Null for the root graph.';

COMMENT ON COLUMN stepstore.messages.parent_tool_call_id IS 'The call whose tool started that agent. Null where delta is off.';

CREATE VIEW stepstore.model_calls AS
 SELECT s.namespace,
    s.name AS session_id,
    w.name AS workflow_id,
        CASE
            WHEN ((r.id IS NULL) OR (r.workflow IS NOT NULL)) THEN (c.run)::text
            ELSE NULL::text
        END AS run_id,
    (split_part(c.key, chr(31), 1) COLLATE "default") AS activity_id,
    COALESCE(c.attempt, ( SELECT min(made.attempt) AS min
           FROM stepstore._attempt_call made
          WHERE ((made.mark = c.mark) AND (made.nonce = c.nonce)))) AS attempt,
    c.graph,
    c.node,
    c.called_at,
    c.provider,
    c.model,
    c.service_tier,
    c.input_tokens,
    COALESCE(c.cache_read_tokens, (0)::bigint) AS cached_input_tokens,
    COALESCE(c.cache_write_tokens, (0)::bigint) AS cache_write_tokens,
    c.output_tokens,
    COALESCE(c.output_reasoning_tokens, (0)::bigint) AS reasoning_tokens,
    (c.input_tokens + c.output_tokens) AS total_tokens,
    trim_scale(c.cost) AS cost,
    c.lost,
    own.labels,
    ( SELECT _graph_run.name
           FROM stepstore._graph_run
          WHERE (_graph_run.id = c.graph_run)) AS graph_run_id,
    c.agent
   FROM ((((stepstore._priced_call c
     LEFT JOIN stepstore._session own ON ((own.id = c.session)))
     JOIN stepstore._scope s ON ((s.id = c.session)))
     LEFT JOIN stepstore._run r ON ((r.id = c.run)))
     LEFT JOIN stepstore._scope w ON ((w.id = r.workflow)));

COMMENT ON COLUMN stepstore.model_calls.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.model_calls.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.model_calls.workflow_id IS 'The Temporal workflow id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.model_calls.run_id IS 'The Temporal run id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.model_calls.activity_id IS 'That of its step in the steps view.';

COMMENT ON COLUMN stepstore.model_calls.attempt IS 'The attempt that made it, counted from 1.';

COMMENT ON COLUMN stepstore.model_calls.graph IS 'The graph or entrypoint; for an ordinary activity, the workflow type.';

COMMENT ON COLUMN stepstore.model_calls.node IS 'The node or task; for an ordinary activity, its type.';

COMMENT ON COLUMN stepstore.model_calls.called_at IS 'When the provider answered.';

COMMENT ON COLUMN stepstore.model_calls.provider IS 'Who bills it, if that is known.';

COMMENT ON COLUMN stepstore.model_calls.model IS 'The model that answered, if it is named.';

COMMENT ON COLUMN stepstore.model_calls.service_tier IS 'Such as flex or priority. Null for the standard one.';

COMMENT ON COLUMN stepstore.model_calls.input_tokens IS 'All input tokens, cache reads and writes included. Null if the provider did not say.';

COMMENT ON COLUMN stepstore.model_calls.cached_input_tokens IS 'The input tokens that were read from a provider cache.';

COMMENT ON COLUMN stepstore.model_calls.cache_write_tokens IS 'The input tokens that were written to a provider cache.';

COMMENT ON COLUMN stepstore.model_calls.output_tokens IS 'All output tokens, reasoning included. Null if the provider did not say.';

COMMENT ON COLUMN stepstore.model_calls.reasoning_tokens IS 'The output tokens that were spent on reasoning.';

COMMENT ON COLUMN stepstore.model_calls.total_tokens IS 'input_tokens plus output_tokens.';

COMMENT ON COLUMN stepstore.model_calls.cost IS 'At the price in model_prices, or else the list price. Null where none is known.';

COMMENT ON COLUMN stepstore.model_calls.lost IS 'True if its attempt failed, timed out, was cancelled or was not accepted.';

COMMENT ON COLUMN stepstore.model_calls.labels IS 'The labels of its session.';

COMMENT ON COLUMN stepstore.model_calls.graph_run_id IS 'The call of a graph that it belongs to. Null outside store.graphs.';

COMMENT ON COLUMN stepstore.model_calls.agent IS 'The subgraph or subagent that made it. Null for the root graph.';

CREATE VIEW stepstore.node_stats AS
 SELECT s.namespace,
    _node_run.graph,
    _node_run.node,
    count(*) AS runs,
    sum(_node_run.failures) AS failures,
    (avg(_node_run.failures))::double precision AS failure_rate,
    sum(_node_run.retries) AS retries,
    (avg(LEAST(_node_run.retries, 1)))::double precision AS retry_rate,
    percentile_cont((0.5)::double precision) WITHIN GROUP (ORDER BY ((_node_run.seconds)::double precision)) AS p50_seconds,
    percentile_cont((0.95)::double precision) WITHIN GROUP (ORDER BY ((_node_run.seconds)::double precision)) AS p95_seconds,
    _node_run.agent
   FROM (stepstore._node_run
     JOIN stepstore._scope s ON ((s.id = _node_run.session)))
  GROUP BY s.namespace, _node_run.graph, _node_run.agent, _node_run.node;

COMMENT ON COLUMN stepstore.node_stats.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.node_stats.graph IS 'The graph or entrypoint; for an ordinary activity, the workflow type.';

COMMENT ON COLUMN stepstore.node_stats.node IS 'The node or task; for an ordinary activity, its type.';

COMMENT ON COLUMN stepstore.node_stats.runs IS 'How often the node ran to an end, without cache hits.';

COMMENT ON COLUMN stepstore.node_stats.failures IS 'How many of those failed or timed out on their last attempt, other than because a step within them did.';

COMMENT ON COLUMN stepstore.node_stats.failure_rate IS 'failures divided by runs.';

COMMENT ON COLUMN stepstore.node_stats.retries IS 'How many attempts came after a first.';

COMMENT ON COLUMN stepstore.node_stats.retry_rate IS 'The share of runs that took more than one attempt.';

COMMENT ON COLUMN stepstore.node_stats.p50_seconds IS 'The median duration of the last attempt.';

COMMENT ON COLUMN stepstore.node_stats.p95_seconds IS 'The 95th percentile of that duration.';

COMMENT ON COLUMN stepstore.node_stats.agent IS 'The subgraph or subagent that has the node. Null for the root graph.';

CREATE VIEW stepstore.retention_log AS
 SELECT started_at,
    ended_at,
    role,
    action,
    outcome,
        CASE
            WHEN (details ? 'session'::text) THEN (details || jsonb_build_object('session', ( SELECT stepstore._keyed(_log_key.key, ((_log.details ->> 'session'::text))::uuid) AS _keyed
               FROM stepstore._log_key)))
            WHEN (jsonb_typeof((details -> 'sessions'::text)) = 'array'::text) THEN (details || jsonb_build_object('sessions', ARRAY( SELECT stepstore._keyed(_log_key.key, (digest.value)::uuid) AS _keyed
               FROM stepstore._log_key,
                jsonb_array_elements_text((_log.details -> 'sessions'::text)) digest(value))))
            ELSE details
        END AS details
   FROM stepstore._log;

COMMENT ON COLUMN stepstore.retention_log.started_at IS 'When it started.';

COMMENT ON COLUMN stepstore.retention_log.ended_at IS 'When it ended. Null until then.';

COMMENT ON COLUMN stepstore.retention_log.role IS 'The Postgres role that acted.';

COMMENT ON COLUMN stepstore.retention_log.action IS 'gc, prune, erase, rekey, hold or release.';

COMMENT ON COLUMN stepstore.retention_log.outcome IS 'started, done, refused or failed.';

COMMENT ON COLUMN stepstore.retention_log.details IS 'What it removed. Sessions appear only as keyed digests.';

CREATE VIEW stepstore.runs AS
 SELECT namespace,
    session_id,
    workflow_id,
    run_id,
    workflow_type,
    status,
    started_at,
    closed_at,
    steps,
    reconciled_at,
    reconciled_event_id,
    reconcile_lag,
    history_complete,
    error
   FROM stepstore._run_summary
  WHERE (NOT only_loaded);

COMMENT ON COLUMN stepstore.runs.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.runs.session_id IS 'The first session that the run served.';

COMMENT ON COLUMN stepstore.runs.workflow_id IS 'The Temporal workflow id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.runs.run_id IS 'The Temporal run id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.runs.workflow_type IS 'The Temporal workflow type.';

COMMENT ON COLUMN stepstore.runs.status IS 'running, completed, failed, cancelled, terminated, timed_out, continued_as_new, or unknown if Temporal dropped it unread.';

COMMENT ON COLUMN stepstore.runs.started_at IS 'When it started.';

COMMENT ON COLUMN stepstore.runs.closed_at IS 'When it closed. Null while it runs.';

COMMENT ON COLUMN stepstore.runs.steps IS 'How many steps it has, without those inherited through a reset.';

COMMENT ON COLUMN stepstore.runs.reconciled_at IS 'When its history was last read.';

COMMENT ON COLUMN stepstore.runs.reconciled_event_id IS 'The last history event that has been read.';

COMMENT ON COLUMN stepstore.runs.reconcile_lag IS 'How overdue the next reading is. Null when none is needed.';

COMMENT ON COLUMN stepstore.runs.history_complete IS 'True once the run has closed and all its history has been read.';

COMMENT ON COLUMN stepstore.runs.error IS 'Why it failed or, while it runs, why its workflow task is failing. Only the type where delta is off or redacted.';

CREATE VIEW stepstore.sessions AS
 SELECT namespace,
    session_id,
    listed AS status,
    graphs,
    started_at,
    last_active_at,
    runs,
    steps,
    failed_steps,
    checkpoints,
    forks,
    held,
    labels,
    error,
    ( SELECT _session.participants
           FROM stepstore._session
          WHERE (_session.id = halves.id)) AS participants
   FROM ( SELECT 'waiting'::text AS listed,
            _session_summary.id,
            _session_summary.digest,
            _session_summary.active_at,
            _session_summary.loaded_at,
            _session_summary.exact_name,
            _session_summary.namespace,
            _session_summary.session_id,
            _session_summary.status,
            _session_summary.error,
            _session_summary.next_nodes,
            _session_summary.graphs,
            _session_summary.started_at,
            _session_summary.last_active_at,
            _session_summary.runs,
            _session_summary.steps,
            _session_summary.failed_steps,
            _session_summary.checkpoints,
            _session_summary.forks,
            _session_summary.held,
            _session_summary.labels
           FROM stepstore._session_summary
          WHERE ((_session_summary.status = 'waiting'::text) AND (_session_summary.id IN ( SELECT _may_be_waiting.session
                   FROM stepstore._may_be_waiting)))
        UNION ALL
         SELECT other.listed,
            _session_summary.id,
            _session_summary.digest,
            _session_summary.active_at,
            _session_summary.loaded_at,
            _session_summary.exact_name,
            _session_summary.namespace,
            _session_summary.session_id,
            _session_summary.status,
            _session_summary.error,
            _session_summary.next_nodes,
            _session_summary.graphs,
            _session_summary.started_at,
            _session_summary.last_active_at,
            _session_summary.runs,
            _session_summary.steps,
            _session_summary.failed_steps,
            _session_summary.checkpoints,
            _session_summary.forks,
            _session_summary.held,
            _session_summary.labels
           FROM (( SELECT 'running'::text AS text
                UNION ALL
                 SELECT 'completed'::text AS text
                UNION ALL
                 SELECT 'failed'::text AS text
                UNION ALL
                 SELECT 'cancelled'::text AS text
                UNION ALL
                 SELECT 'terminated'::text AS text
                UNION ALL
                 SELECT 'timed_out'::text AS text
                UNION ALL
                 SELECT 'continued_as_new'::text AS text
                UNION ALL
                 SELECT 'unknown'::text AS text
                UNION ALL
                 SELECT 'idle'::text AS text) other(listed)
             JOIN stepstore._session_summary ON ((_session_summary.status = other.listed)))) halves;

COMMENT ON COLUMN stepstore.sessions.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.sessions.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.sessions.status IS 'waiting at an interrupt or a breakpoint, running, how its last run or graph ended, or else idle.';

COMMENT ON COLUMN stepstore.sessions.graphs IS 'The graphs that ran in it.';

COMMENT ON COLUMN stepstore.sessions.started_at IS 'When it started.';

COMMENT ON COLUMN stepstore.sessions.last_active_at IS 'Its latest step, checkpoint, or start or end of a run.';

COMMENT ON COLUMN stepstore.sessions.runs IS 'How many workflow runs served it.';

COMMENT ON COLUMN stepstore.sessions.steps IS 'How many steps it has, without those inherited through a reset.';

COMMENT ON COLUMN stepstore.sessions.failed_steps IS 'How many of its steps failed or timed out, other than because a step within them did.';

COMMENT ON COLUMN stepstore.sessions.checkpoints IS 'How many checkpoints it has.';

COMMENT ON COLUMN stepstore.sessions.forks IS 'How often its checkpoints branch, by time travel or by two writers.';

COMMENT ON COLUMN stepstore.sessions.held IS 'True while a hold protects it from prune and erase.';

COMMENT ON COLUMN stepstore.sessions.labels IS 'Says whose it is, such as by user_id and tenant_id. Every value is text.';

COMMENT ON COLUMN stepstore.sessions.error IS 'Why its last run or graph failed, or why its workflow task is failing.';

COMMENT ON COLUMN stepstore.sessions.participants IS 'Each other user_id and tenant_id that a call has brought, as an object of one label.';

CREATE VIEW stepstore.steps AS
 SELECT s.namespace,
    s.name AS session_id,
    w.name AS workflow_id,
    a.run_id,
    (split_part(a.key, chr(31), 1) COLLATE "default") AS activity_id,
    a.kind,
    a.graph,
    a.node,
    a.step,
    COALESCE(a.path, ''::text) AS task_path,
    COALESCE(a.checkpoint_ns, ''::text) AS checkpoint_ns,
    (a.checkpoint_id)::text AS checkpoint_id,
    a.attempt,
    a.shown_status AS status,
    a.started_at,
    a.ended_at,
    (a.ended_at - a.started_at) AS duration,
    a.delta,
    a.delta_complete,
    a.error,
    (a.inherited_from)::text AS inherited_from_run_id,
    ( SELECT _graph_run.name
           FROM stepstore._graph_run
          WHERE (_graph_run.id = a.graph_run)) AS graph_run_id,
    a.agent
   FROM ((stepstore._attempt_status a
     JOIN stepstore._scope s ON ((s.id = a.session)))
     LEFT JOIN stepstore._scope w ON ((w.id = a.workflow)))
  WHERE a.is_final;

COMMENT ON COLUMN stepstore.steps.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.steps.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.steps.workflow_id IS 'The Temporal workflow id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.steps.run_id IS 'The Temporal run id. Null outside Temporal.';

COMMENT ON COLUMN stepstore.steps.activity_id IS 'The Temporal activity id; for other kinds of step, the LangGraph task id.';

COMMENT ON COLUMN stepstore.steps.kind IS 'activity, workflow, cached, update or graph.';

COMMENT ON COLUMN stepstore.steps.graph IS 'The graph or entrypoint; for an ordinary activity, the workflow type.';

COMMENT ON COLUMN stepstore.steps.node IS 'The node or task; for an ordinary activity, its type.';

COMMENT ON COLUMN stepstore.steps.step IS 'The LangGraph superstep. It starts again in a subgraph.';

COMMENT ON COLUMN stepstore.steps.task_path IS 'Orders the Send branches or tasks of a superstep. Empty for other nodes.';

COMMENT ON COLUMN stepstore.steps.checkpoint_ns IS 'The subgraph that it ran in. Empty for the root graph.';

COMMENT ON COLUMN stepstore.steps.checkpoint_id IS 'The checkpoint that it started from; for an update, the one that it made.';

COMMENT ON COLUMN stepstore.steps.attempt IS 'The attempt, counted from 1.';

COMMENT ON COLUMN stepstore.steps.status IS 'running, reported, completed, interrupted, failed, timed_out or cancelled.';

COMMENT ON COLUMN stepstore.steps.started_at IS 'When it started.';

COMMENT ON COLUMN stepstore.steps.ended_at IS 'When it ended. Null until then.';

COMMENT ON COLUMN stepstore.steps.duration IS 'ended_at minus started_at.';

COMMENT ON COLUMN stepstore.steps.delta IS 'A copy of the update that the node returned.';

COMMENT ON COLUMN stepstore.steps.delta_complete IS 'False where delta was cut, cleaned, redacted, turned off or dropped.';

COMMENT ON COLUMN stepstore.steps.error IS 'The type and message of its error; only the type where delta is off or redacted.';

COMMENT ON COLUMN stepstore.steps.inherited_from_run_id IS 'After a reset, the run that really executed this step.';

COMMENT ON COLUMN stepstore.steps.graph_run_id IS 'The call of a graph that it belongs to. Null outside store.graphs.';

COMMENT ON COLUMN stepstore.steps.agent IS 'The subgraph or subagent that it belongs to. Null for the root graph.';

CREATE VIEW stepstore.storage_usage AS
 SELECT owned.namespace,
    owned.session_id,
    owned.scope,
    b.blobs,
    b.payload_bytes,
    b.stored_bytes,
    b.s3_bytes,
    own.labels
   FROM (stepstore._scope_owner owned
     LEFT JOIN stepstore._session own ON ((own.id = owned.session))),
    LATERAL ( SELECT count(*) AS blobs,
            sum(_sized_blob.size) AS payload_bytes,
            sum(_sized_blob.stored_size) AS stored_bytes,
            COALESCE(sum(_sized_blob.stored_size) FILTER (WHERE _sized_blob.in_s3), (0)::bigint) AS s3_bytes
           FROM stepstore._sized_blob
          WHERE (_sized_blob.scope = owned.id)) b
  WHERE (b.blobs > 0);

COMMENT ON COLUMN stepstore.storage_usage.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.storage_usage.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.storage_usage.scope IS 'The workflow id, or for checkpoints the thread id, that owns the blobs.';

COMMENT ON COLUMN stepstore.storage_usage.blobs IS 'How many distinct payloads and values are stored.';

COMMENT ON COLUMN stepstore.storage_usage.payload_bytes IS 'Their size as handed over.';

COMMENT ON COLUMN stepstore.storage_usage.stored_bytes IS 'The size of their bodies, without rows and indexes.';

COMMENT ON COLUMN stepstore.storage_usage.s3_bytes IS 'The part of stored_bytes that is in S3.';

COMMENT ON COLUMN stepstore.storage_usage.labels IS 'The labels of its session.';

CREATE VIEW stepstore.token_usage AS
 SELECT c.namespace,
    c.session_id,
    c.graph,
    c.node,
    c.model,
    c.day,
    (sum(c.calls))::bigint AS calls,
    (sum(c.input_tokens))::bigint AS input_tokens,
    (sum(c.cached_input_tokens))::bigint AS cached_input_tokens,
    (sum(c.output_tokens))::bigint AS output_tokens,
    (sum(c.total_tokens))::bigint AS total_tokens,
    trim_scale(sum(c.cost)) AS cost,
    c.service_tier,
    (sum(c.cache_write_tokens))::bigint AS cache_write_tokens,
    (sum(c.reasoning_tokens))::bigint AS reasoning_tokens,
    (sum(c.unpriced_calls))::bigint AS unpriced_calls,
    (sum(c.lost_calls))::bigint AS lost_calls,
    own.labels,
    c.agent
   FROM (stepstore._call_figures c
     LEFT JOIN stepstore._session own ON ((own.id = c.session)))
  GROUP BY c.namespace, c.session_id, c.graph, c.agent, c.node, c.model, c.day, c.service_tier, own.labels;

COMMENT ON COLUMN stepstore.token_usage.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.token_usage.session_id IS 'The LangGraph thread id, or the workflow id where there is none. Null in the totals of removed sessions.';

COMMENT ON COLUMN stepstore.token_usage.graph IS 'The graph or entrypoint; for an ordinary activity, the workflow type.';

COMMENT ON COLUMN stepstore.token_usage.node IS 'The node or task; for an ordinary activity, its type.';

COMMENT ON COLUMN stepstore.token_usage.model IS 'The model that answered, if it is named.';

COMMENT ON COLUMN stepstore.token_usage.day IS 'The day, in UTC.';

COMMENT ON COLUMN stepstore.token_usage.calls IS 'How many model calls, lost ones included.';

COMMENT ON COLUMN stepstore.token_usage.input_tokens IS 'All input tokens, cache reads and writes included.';

COMMENT ON COLUMN stepstore.token_usage.cached_input_tokens IS 'The input tokens that were read from a provider cache.';

COMMENT ON COLUMN stepstore.token_usage.output_tokens IS 'All output tokens, reasoning included.';

COMMENT ON COLUMN stepstore.token_usage.total_tokens IS 'input_tokens plus output_tokens.';

COMMENT ON COLUMN stepstore.token_usage.cost IS 'The cost of the calls that have a price. Null if none has.';

COMMENT ON COLUMN stepstore.token_usage.service_tier IS 'Such as flex or priority. Null for the standard one.';

COMMENT ON COLUMN stepstore.token_usage.cache_write_tokens IS 'The input tokens that were written to a provider cache.';

COMMENT ON COLUMN stepstore.token_usage.reasoning_tokens IS 'The output tokens that were spent on reasoning.';

COMMENT ON COLUMN stepstore.token_usage.unpriced_calls IS 'How many of the calls have no price, and so are not in cost.';

COMMENT ON COLUMN stepstore.token_usage.lost_calls IS 'How many of the calls were made by attempts that were lost.';

COMMENT ON COLUMN stepstore.token_usage.labels IS 'The labels of its session.';

COMMENT ON COLUMN stepstore.token_usage.agent IS 'The subgraph or subagent that made the calls. Null for the root graph.';

CREATE VIEW stepstore.tool_calls AS
 SELECT s.namespace,
    s.name AS session_id,
    c."position",
    c.tool_call_id,
    c.ran_name AS name,
    c.ran_arguments AS arguments,
        CASE
            WHEN (c.result_position IS NULL) THEN 'pending'::text
            WHEN c.result_failed THEN 'error'::text
            ELSE 'success'::text
        END AS status,
    c.result_position,
    c.created_at AS called_at,
        CASE
            WHEN (c.result_position <> c."position") THEN COALESCE(c.result_duration, ( SELECT (a.ended_at - a.started_at)
               FROM stepstore._attempt_status a
              WHERE ((a.run = c.first_run) AND (a.node = c.name) AND (a.step IS NULL) AND (a.kind = 'activity'::text) AND a.is_final AND (a.started_at > c.first_started_at))
              ORDER BY (length(a.key)), a.key
             OFFSET (c.nth_of_name - 1)
             LIMIT 1))
            ELSE NULL::interval
        END AS duration,
    c.first_graph AS graph,
    c.first_node AS node,
    c.shown_key AS state_key,
    c.first_agent AS agent,
    c.parent_tool_call_id
   FROM stepstore._scope s,
    LATERAL ( WITH events AS (
                 SELECT m."position",
                    m.turn,
                    m.created_at,
                    m.first_run,
                    m.first_key,
                    m.first_started_at,
                    m.first_graph,
                    m.first_node,
                    m.shown_key,
                    m.first_agent,
                    m.first_parent_call,
                    m.parent_tool_call_id,
                    t.place,
                    t.call,
                    t.failed,
                    t.tool_call_id,
                    t.name,
                    t.arguments,
                        CASE
                            WHEN (m.kind = 'ran'::text) THEN 'ran'::text
                            ELSE t.kind
                        END AS kind,
                    COALESCE(t.duration,
                        CASE
                            WHEN m.first_is_step THEN (m.created_at - m.first_started_at)
                            ELSE NULL::interval
                        END) AS duration,
                    max(m."position") FILTER (WHERE (t.kind = 'call'::text)) OVER (PARTITION BY t.call, m.first_parent_call ORDER BY m."position") AS asked_at
                   FROM stepstore._mention m,
                    LATERAL ( SELECT _tool_call.run,
                            _tool_call.call,
                            _tool_call.duration,
                            _tool_call.attempt,
                            _tool_call.number,
                            _tool_call.place,
                            _tool_call.failed,
                            _tool_call.key,
                            _tool_call.kind,
                            _tool_call.tool_call_id,
                            _tool_call.name,
                            _tool_call.arguments
                           FROM stepstore._tool_call
                          WHERE ((_tool_call.run = m.run) AND (_tool_call.key = m.key) AND (_tool_call.attempt = m.attempt) AND (_tool_call.number = m.number))
                         OFFSET 0) t
                  WHERE ((m.session = s.id) AND (m.is_shown OR (m.kind = 'ran'::text)))
                ), numbered AS (
                 SELECT events."position",
                    events.turn,
                    events.created_at,
                    events.first_run,
                    events.first_key,
                    events.first_started_at,
                    events.first_graph,
                    events.first_node,
                    events.shown_key,
                    events.first_agent,
                    events.first_parent_call,
                    events.parent_tool_call_id,
                    events.place,
                    events.call,
                    events.failed,
                    events.tool_call_id,
                    events.name,
                    events.arguments,
                    events.kind,
                    events.duration,
                    events.asked_at,
                        CASE
                            WHEN (events.kind = 'ran'::text) THEN (1)::bigint
                            ELSE row_number() OVER (PARTITION BY events.call, events.first_parent_call, events.asked_at, events.kind ORDER BY events."position", events.place)
                        END AS nth,
                    row_number() OVER (PARTITION BY events.first_run, events.first_key, events.name, events.kind ORDER BY events."position", events.place) AS nth_of_name
                   FROM events
                )
         SELECT counted."position",
            counted.turn,
            counted.created_at,
            counted.first_run,
            counted.first_key,
            counted.first_started_at,
            counted.first_graph,
            counted.first_node,
            counted.shown_key,
            counted.first_agent,
            counted.first_parent_call,
            counted.parent_tool_call_id,
            counted.place,
            counted.call,
            counted.failed,
            counted.tool_call_id,
            counted.name,
            counted.arguments,
            counted.kind,
            counted.duration,
            counted.asked_at,
            counted.nth,
            counted.nth_of_name,
            counted.ran,
            min(counted."position") FILTER (WHERE (counted.kind = 'result'::text)) OVER same AS result_position,
            bool_or(counted.failed) OVER same AS result_failed,
            min(counted.duration) FILTER (WHERE (counted.kind = 'result'::text)) OVER same AS result_duration,
            nth_value(counted.name, counted.ran) OVER same AS ran_name,
            nth_value(counted.arguments, counted.ran) OVER same AS ran_arguments
           FROM ( SELECT numbered."position",
                    numbered.turn,
                    numbered.created_at,
                    numbered.first_run,
                    numbered.first_key,
                    numbered.first_started_at,
                    numbered.first_graph,
                    numbered.first_node,
                    numbered.shown_key,
                    numbered.first_agent,
                    numbered.first_parent_call,
                    numbered.parent_tool_call_id,
                    numbered.place,
                    numbered.call,
                    numbered.failed,
                    numbered.tool_call_id,
                    numbered.name,
                    numbered.arguments,
                    numbered.kind,
                    numbered.duration,
                    numbered.asked_at,
                    numbered.nth,
                    numbered.nth_of_name,
                    ((1 + count(*) FILTER (WHERE (numbered.kind = 'ran'::text)) OVER (PARTITION BY numbered.call, numbered.first_parent_call, numbered.asked_at, numbered.nth)))::integer AS ran
                   FROM numbered) counted
          WINDOW same AS (PARTITION BY counted.call, counted.first_parent_call, counted.asked_at, counted.nth ORDER BY counted.kind, counted.turn ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)) c
  WHERE (c.kind = 'call'::text);

COMMENT ON COLUMN stepstore.tool_calls.namespace IS 'The Temporal namespace.';

COMMENT ON COLUMN stepstore.tool_calls.session_id IS 'The LangGraph thread id, or the workflow id where there is none.';

COMMENT ON COLUMN stepstore.tool_calls."position" IS 'The position of the message that made the call.';

COMMENT ON COLUMN stepstore.tool_calls.tool_call_id IS 'The id that the model gave it.';

COMMENT ON COLUMN stepstore.tool_calls.name IS 'The tool that ran.';

COMMENT ON COLUMN stepstore.tool_calls.arguments IS 'A copy of the arguments that it ran with. A string if they are not valid JSON.';

COMMENT ON COLUMN stepstore.tool_calls.status IS 'success, error, or pending while no message answers it.';

COMMENT ON COLUMN stepstore.tool_calls.result_position IS 'The position of the message that answers it. Its own, where the provider ran the tool.';

COMMENT ON COLUMN stepstore.tool_calls.called_at IS 'The time of the message that made the call.';

COMMENT ON COLUMN stepstore.tool_calls.duration IS 'How long the tool ran or, where that was not observed, the step that returned its result.';

COMMENT ON COLUMN stepstore.tool_calls.graph IS 'The graph or entrypoint.';

COMMENT ON COLUMN stepstore.tool_calls.node IS 'The node or task that made the call.';

COMMENT ON COLUMN stepstore.tool_calls.state_key IS 'That of the message that made the call.';

COMMENT ON COLUMN stepstore.tool_calls.agent IS 'The subgraph or subagent that made the call. Null for the root graph.';

COMMENT ON COLUMN stepstore.tool_calls.parent_tool_call_id IS 'The call whose tool started that agent. Null where delta is off.';

ALTER TABLE ONLY stepstore._api_assistant
    ADD CONSTRAINT _api_assistant_pkey PRIMARY KEY (namespace, id);

ALTER TABLE ONLY stepstore._api_assistant_version
    ADD CONSTRAINT _api_assistant_version_pkey PRIMARY KEY (namespace, id, version);

ALTER TABLE ONLY stepstore._api_cron
    ADD CONSTRAINT _api_cron_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._api_key
    ADD CONSTRAINT _api_key_pkey PRIMARY KEY (namespace);

ALTER TABLE ONLY stepstore._api_run
    ADD CONSTRAINT _api_run_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._api_thread
    ADD CONSTRAINT _api_thread_pkey PRIMARY KEY (session);

ALTER TABLE ONLY stepstore._attempt
    ADD CONSTRAINT _attempt_pkey PRIMARY KEY (run, key, attempt);

ALTER TABLE ONLY stepstore._blob_part
    ADD CONSTRAINT _blob_part_pkey PRIMARY KEY (blob, "position");

ALTER TABLE ONLY stepstore._blob
    ADD CONSTRAINT _blob_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._call_lease
    ADD CONSTRAINT _call_lease_pkey PRIMARY KEY (session, name);

ALTER TABLE ONLY stepstore._call
    ADD CONSTRAINT _call_pkey PRIMARY KEY (run, name);

ALTER TABLE ONLY stepstore._checkpoint
    ADD CONSTRAINT _checkpoint_pkey PRIMARY KEY (ref);

ALTER TABLE ONLY stepstore._checkpoint_value
    ADD CONSTRAINT _checkpoint_value_pkey PRIMARY KEY (checkpoint, blob);

ALTER TABLE ONLY stepstore._checkpoint_write
    ADD CONSTRAINT _checkpoint_write_pkey PRIMARY KEY (session, checkpoint, "position");

ALTER TABLE ONLY stepstore._child_session
    ADD CONSTRAINT _child_session_pkey PRIMARY KEY (session);

ALTER TABLE ONLY stepstore._compatibility
    ADD CONSTRAINT _compatibility_pkey PRIMARY KEY (oldest_revision);

ALTER TABLE ONLY stepstore._fence
    ADD CONSTRAINT _fence_pkey PRIMARY KEY (run);

ALTER TABLE ONLY stepstore._graph_read
    ADD CONSTRAINT _graph_read_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._graph_run
    ADD CONSTRAINT _graph_run_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._hold
    ADD CONSTRAINT _hold_pkey PRIMARY KEY (session);

ALTER TABLE ONLY stepstore._holder
    ADD CONSTRAINT _holder_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._input_value
    ADD CONSTRAINT _input_value_pkey PRIMARY KEY (input, blob);

ALTER TABLE ONLY stepstore._lease
    ADD CONSTRAINT _lease_pkey PRIMARY KEY (name);

ALTER TABLE ONLY stepstore._log_key
    ADD CONSTRAINT _log_key_pkey PRIMARY KEY (only_row);

ALTER TABLE ONLY stepstore._log
    ADD CONSTRAINT _log_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._mark
    ADD CONSTRAINT _mark_pkey PRIMARY KEY (holder, blob);

ALTER TABLE ONLY stepstore._memory
    ADD CONSTRAINT _memory_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._memory_vector
    ADD CONSTRAINT _memory_vector_pkey PRIMARY KEY (memory, "position");

ALTER TABLE ONLY stepstore._memory_writer
    ADD CONSTRAINT _memory_writer_pkey PRIMARY KEY (memory, writer);

ALTER TABLE ONLY stepstore._message
    ADD CONSTRAINT _message_pkey PRIMARY KEY (run, key, attempt, number);

ALTER TABLE ONLY stepstore._model_call
    ADD CONSTRAINT _model_call_pkey PRIMARY KEY (mark, nonce);

ALTER TABLE ONLY stepstore._namespace
    ADD CONSTRAINT _namespace_pkey PRIMARY KEY (name);

ALTER TABLE ONLY stepstore._object
    ADD CONSTRAINT _object_pkey PRIMARY KEY (url);

ALTER TABLE ONLY stepstore._other_store
    ADD CONSTRAINT _other_store_pkey PRIMARY KEY (session, class_name);

ALTER TABLE ONLY stepstore._piece
    ADD CONSTRAINT _piece_pkey PRIMARY KEY (object, start);

ALTER TABLE ONLY stepstore._pruned_label
    ADD CONSTRAINT _pruned_label_pkey PRIMARY KEY (session);

ALTER TABLE ONLY stepstore._pruned_workflow
    ADD CONSTRAINT _pruned_workflow_pkey PRIMARY KEY (session, workflow);

ALTER TABLE ONLY stepstore._run
    ADD CONSTRAINT _run_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._scope
    ADD CONSTRAINT _scope_digest_key UNIQUE (digest);

ALTER TABLE ONLY stepstore._scope
    ADD CONSTRAINT _scope_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._session
    ADD CONSTRAINT _session_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._session_reader
    ADD CONSTRAINT _session_reader_pkey PRIMARY KEY (session, workflow);

ALTER TABLE ONLY stepstore._sign_out
    ADD CONSTRAINT _sign_out_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._stepless_run
    ADD CONSTRAINT _stepless_run_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._stepstore_version
    ADD CONSTRAINT _stepstore_version_pkc PRIMARY KEY (version_num);

ALTER TABLE ONLY stepstore._store
    ADD CONSTRAINT _store_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._stream_batch
    ADD CONSTRAINT _stream_batch_pkey PRIMARY KEY (stream, "position");

ALTER TABLE ONLY stepstore._stream
    ADD CONSTRAINT _stream_pkey PRIMARY KEY (id);

ALTER TABLE ONLY stepstore._task_fence
    ADD CONSTRAINT _task_fence_pkey PRIMARY KEY (run, task);

ALTER TABLE ONLY stepstore._thread
    ADD CONSTRAINT _thread_pkey PRIMARY KEY (session);

ALTER TABLE ONLY stepstore._tombstone
    ADD CONSTRAINT _tombstone_pkey PRIMARY KEY (digest);

ALTER TABLE ONLY stepstore._tool_call
    ADD CONSTRAINT _tool_call_pkey PRIMARY KEY (run, key, attempt, number, place);

ALTER TABLE ONLY stepstore._trash
    ADD CONSTRAINT _trash_pkey PRIMARY KEY (url);

ALTER TABLE ONLY stepstore._unneeded
    ADD CONSTRAINT _unneeded_pkey PRIMARY KEY (blob);

ALTER TABLE ONLY stepstore.model_prices
    ADD CONSTRAINT model_prices_pkey PRIMARY KEY (model);

CREATE INDEX _api_assistant__buckets_idx ON stepstore._api_assistant USING gin (stepstore._buckets(terms)) WITH (fastupdate=off);

CREATE INDEX _api_cron_next_at_idx ON stepstore._api_cron USING btree (next_at) WHERE is_enabled;

CREATE INDEX _api_cron_session_idx ON stepstore._api_cron USING btree (session) WHERE (session IS NOT NULL);

CREATE INDEX _api_run_due_at_idx ON stepstore._api_run USING btree (due_at) WHERE (due_at IS NOT NULL);

CREATE INDEX _api_run_session_created_at_idx ON stepstore._api_run USING btree (session, created_at);

CREATE INDEX _api_run_session_idx ON stepstore._api_run USING btree (session) WHERE (call IS NOT NULL);

CREATE INDEX _api_thread__buckets_idx ON stepstore._api_thread USING gin (stepstore._buckets(terms)) WITH (fastupdate=off);

CREATE UNIQUE INDEX _api_thread_namespace_id_idx ON stepstore._api_thread USING btree (namespace, id);

CREATE INDEX _api_thread_namespace_updated_at_idx ON stepstore._api_thread USING btree (namespace, updated_at) WHERE (document IS NOT NULL);

CREATE INDEX _attempt_changed_at_idx ON stepstore._attempt USING brin (changed_at) WITH (autosummarize='on');

CREATE INDEX _attempt_details_idx ON stepstore._attempt USING btree (details) WHERE (details IS NOT NULL);

CREATE INDEX _attempt_input_idx ON stepstore._attempt USING btree (input) WHERE (input IS NOT NULL);

CREATE INDEX _attempt_result_idx ON stepstore._attempt USING btree (result) WHERE (result IS NOT NULL);

CREATE INDEX _attempt_session_idx ON stepstore._attempt USING btree (session);

CREATE INDEX _attempt_started_at_idx ON stepstore._attempt USING btree (started_at);

CREATE INDEX _attempt_word_buckets_idx ON stepstore._attempt USING gin (stepstore._word_buckets(words)) WITH (fastupdate=off) WHERE (words IS NOT NULL);
ALTER INDEX stepstore._attempt_word_buckets_idx ALTER COLUMN 1 SET STATISTICS 0;

CREATE INDEX _blob_base_idx ON stepstore._blob USING btree (base) WHERE (base IS NOT NULL);

CREATE INDEX _blob_object_idx ON stepstore._blob USING btree (object) WHERE (object IS NOT NULL);

CREATE INDEX _blob_part_part_idx ON stepstore._blob_part USING btree (part);

CREATE INDEX _blob_scope_idx ON stepstore._blob USING btree (scope);

CREATE INDEX _call_blob_idx ON stepstore._call USING btree (blob);

CREATE INDEX _call_session_name_idx ON stepstore._call USING btree (session, name) WHERE (session IS NOT NULL);

CREATE INDEX _checkpoint_document_idx ON stepstore._checkpoint USING btree (document);

CREATE INDEX _checkpoint_graph_run_idx ON stepstore._checkpoint USING btree (metadata_run) WHERE (metadata_run IS NOT NULL);

CREATE INDEX _checkpoint_run_idx ON stepstore._checkpoint USING btree (run) WHERE (run IS NOT NULL);

CREATE INDEX _checkpoint_session_ns_id_idx ON stepstore._checkpoint USING btree (session, ns, id);

CREATE INDEX _checkpoint_value_blob_idx ON stepstore._checkpoint_value USING btree (blob);

CREATE INDEX _checkpoint_write_blob_idx ON stepstore._checkpoint_write USING btree (blob);

CREATE INDEX _checkpoint_write_run_idx ON stepstore._checkpoint_write USING btree (run) WHERE (run IS NOT NULL);

CREATE INDEX _child_session_parent_idx ON stepstore._child_session USING btree (parent);

CREATE INDEX _fence_previous_run_idx ON stepstore._fence USING btree (previous_run) WHERE (previous_run IS NOT NULL);

CREATE INDEX _graph_run_check_at_idx ON stepstore._graph_run USING btree (check_at) WHERE (check_at IS NOT NULL);

CREATE INDEX _graph_run_input_idx ON stepstore._graph_run USING btree (input) WHERE (input IS NOT NULL);

CREATE INDEX _graph_run_output_idx ON stepstore._graph_run USING btree (output) WHERE (output IS NOT NULL);

CREATE UNIQUE INDEX _graph_run_session_idx ON stepstore._graph_run USING btree (session) WHERE (has_turn AND (own_ns IS NULL));

CREATE UNIQUE INDEX _graph_run_session_name_idx ON stepstore._graph_run USING btree (session, name);

CREATE INDEX _graph_run_session_position_idx ON stepstore._graph_run USING btree (session, "position");

CREATE INDEX _graph_run_session_position_idx1 ON stepstore._graph_run USING btree (session, "position") WHERE (ended_at IS NULL);

CREATE INDEX _holder_name_digest_idx ON stepstore._holder USING btree (name_digest);

CREATE INDEX _holder_schedule_idx ON stepstore._holder USING btree (schedule) WHERE (schedule IS NOT NULL);

CREATE INDEX _input_value_blob_idx ON stepstore._input_value USING btree (blob);

CREATE INDEX _mark_blob_idx ON stepstore._mark USING btree (blob);

CREATE INDEX _memory_expires_at_idx ON stepstore._memory USING btree (expires_at) WHERE (expires_at IS NOT NULL);

CREATE INDEX _memory_path_digest_idx ON stepstore._memory USING btree (path_digest);

CREATE INDEX _memory_path_digest_idx1 ON stepstore._memory USING btree (path_digest) WHERE (plain_copy IS NULL);

CREATE INDEX _memory_writer_session_idx ON stepstore._memory_writer USING btree (session) WHERE (session IS NOT NULL);

CREATE INDEX _memory_writer_writer_idx ON stepstore._memory_writer USING btree (writer);

CREATE INDEX _message_fingerprint_idx ON stepstore._message USING btree (fingerprint) WHERE is_linkable;

CREATE INDEX _model_call_called_at_idx ON stepstore._model_call USING btree (called_at);

CREATE INDEX _model_call_day_idx ON stepstore._model_call USING btree (((timezone('UTC'::text, called_at))::date));

CREATE INDEX _model_call_graph_run_idx ON stepstore._model_call USING btree (graph_run) WHERE (graph_run IS NOT NULL);

CREATE INDEX _model_call_session_run_key_idx ON stepstore._model_call USING btree (session, run, key);

CREATE INDEX _pruned_label_labels_idx ON stepstore._pruned_label USING gin (labels jsonb_path_ops) WITH (fastupdate=off);

CREATE INDEX _pruned_workflow_workflow_idx ON stepstore._pruned_workflow USING btree (workflow);

CREATE INDEX _run_due_at_idx ON stepstore._run USING btree (due_at) WHERE (due_at IS NOT NULL);

CREATE INDEX _run_id_text ON stepstore._run USING btree ((
CASE
    WHEN (workflow IS NOT NULL) THEN (id)::text
    ELSE NULL::text
END));

CREATE INDEX _run_session_idx ON stepstore._run USING btree (session);

CREATE INDEX _run_session_idx1 ON stepstore._run USING btree (session) WHERE left_question;

CREATE INDEX _run_workflow_idx ON stepstore._run USING btree (workflow);

CREATE INDEX _scope_name_buckets_idx ON stepstore._scope USING gin (stepstore._name_buckets(name)) WITH (fastupdate=off);

CREATE INDEX _scope_name_idx ON stepstore._scope USING hash (name);

CREATE INDEX _session_changed_at_idx ON stepstore._session USING btree (changed_at) WHERE (changed_at IS NOT NULL);

CREATE INDEX _session_label_buckets_idx ON stepstore._session USING gin (stepstore._buckets(stepstore._label_terms(labels))) WITH (fastupdate=off) WHERE (labels <> '{}'::jsonb);

CREATE INDEX _session_labels_idx ON stepstore._session USING gin (labels jsonb_path_ops) WITH (fastupdate=off);

CREATE INDEX _session_namespace_active_at_id_idx ON stepstore._session USING btree (namespace, active_at, id);

CREATE INDEX _session_namespace_idx ON stepstore._session USING btree (namespace) WHERE needs_backfill;

CREATE INDEX _session_reader_workflow_idx ON stepstore._session_reader USING btree (workflow);

CREATE INDEX _stream_batch_blob_idx ON stepstore._stream_batch USING btree (blob);

CREATE UNIQUE INDEX _stream_batch_id_idx ON stepstore._stream_batch USING btree (id) WHERE (id IS NOT NULL);

CREATE INDEX _stream_run_idx ON stepstore._stream USING btree (run);

CREATE INDEX _stream_session_idx ON stepstore._stream USING btree (session);

CREATE INDEX _thread_run_idx ON stepstore._thread USING btree (run) WHERE (run IS NOT NULL);

CREATE INDEX _thread_session_idx ON stepstore._thread USING btree (session) WHERE (status = 'waiting'::text);

CREATE INDEX _tool_call_run_key_attempt_idx ON stepstore._tool_call USING btree (run, key, attempt) WHERE failed;

CREATE TRIGGER admit_message BEFORE INSERT ON stepstore._message FOR EACH ROW EXECUTE FUNCTION stepstore._admit_message();

CREATE TRIGGER drop_replaced_messages BEFORE UPDATE OF started_at ON stepstore._attempt FOR EACH ROW WHEN ((old.status = 'completed'::text)) EXECUTE FUNCTION stepstore._drop_replaced_messages();

CREATE TRIGGER leave_out_deleted_content BEFORE INSERT ON stepstore._attempt FOR EACH ROW WHEN (((new.kind = 'activity'::text) OR (new.input IS NOT NULL))) EXECUTE FUNCTION stepstore._leave_out_deleted_content();

CREATE TRIGGER leave_out_rolled_back_words BEFORE INSERT ON stepstore._attempt FOR EACH ROW WHEN ((new.graph_run IS NOT NULL)) EXECUTE FUNCTION stepstore._leave_out_rolled_back_words();

CREATE TRIGGER link_messages AFTER INSERT ON stepstore._message REFERENCING NEW TABLE AS added FOR EACH STATEMENT EXECUTE FUNCTION stepstore._link_messages();

CREATE TRIGGER note_change BEFORE UPDATE ON stepstore._attempt FOR EACH ROW WHEN ((((((((old.status IS DISTINCT FROM new.status) OR (old.rejected IS DISTINCT FROM new.rejected)) OR (old.started_at IS DISTINCT FROM new.started_at)) OR (old.ended_at IS DISTINCT FROM new.ended_at)) OR (old.error IS DISTINCT FROM new.error)) OR (old.result IS DISTINCT FROM new.result)) OR (old.delta IS DISTINCT FROM new.delta))) EXECUTE FUNCTION stepstore._note_change();

CREATE TRIGGER note_change BEFORE UPDATE OF labels ON stepstore._session FOR EACH ROW WHEN ((old.labels <> new.labels)) EXECUTE FUNCTION stepstore._note_change();

ALTER TABLE ONLY stepstore._api_assistant_version
    ADD CONSTRAINT _api_assistant_version_namespace_id_fkey FOREIGN KEY (namespace, id) REFERENCES stepstore._api_assistant(namespace, id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._api_cron
    ADD CONSTRAINT _api_cron_session_fkey FOREIGN KEY (session) REFERENCES stepstore._api_thread(session) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._api_run
    ADD CONSTRAINT _api_run_session_fkey FOREIGN KEY (session) REFERENCES stepstore._api_thread(session) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._api_thread
    ADD CONSTRAINT _api_thread_session_fkey FOREIGN KEY (session) REFERENCES stepstore._session(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._attempt
    ADD CONSTRAINT _attempt_details_fkey FOREIGN KEY (details) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._attempt
    ADD CONSTRAINT _attempt_input_fkey FOREIGN KEY (input) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._attempt
    ADD CONSTRAINT _attempt_result_fkey FOREIGN KEY (result) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._attempt
    ADD CONSTRAINT _attempt_run_fkey FOREIGN KEY (run) REFERENCES stepstore._run(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._attempt
    ADD CONSTRAINT _attempt_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE;

ALTER TABLE ONLY stepstore._blob
    ADD CONSTRAINT _blob_base_fkey FOREIGN KEY (base) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._blob
    ADD CONSTRAINT _blob_object_fkey FOREIGN KEY (object) REFERENCES stepstore._object(url);

ALTER TABLE ONLY stepstore._blob_part
    ADD CONSTRAINT _blob_part_blob_fkey FOREIGN KEY (blob) REFERENCES stepstore._blob(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._blob_part
    ADD CONSTRAINT _blob_part_part_fkey FOREIGN KEY (part) REFERENCES stepstore._blob(id) DEFERRABLE INITIALLY DEFERRED;

ALTER TABLE ONLY stepstore._blob
    ADD CONSTRAINT _blob_scope_fkey FOREIGN KEY (scope) REFERENCES stepstore._scope(id);

ALTER TABLE ONLY stepstore._call
    ADD CONSTRAINT _call_blob_fkey FOREIGN KEY (blob) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._call_lease
    ADD CONSTRAINT _call_lease_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._call
    ADD CONSTRAINT _call_run_fkey FOREIGN KEY (run) REFERENCES stepstore._run(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._call
    ADD CONSTRAINT _call_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._checkpoint
    ADD CONSTRAINT _checkpoint_document_fkey FOREIGN KEY (document) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._checkpoint
    ADD CONSTRAINT _checkpoint_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id);

ALTER TABLE ONLY stepstore._checkpoint_value
    ADD CONSTRAINT _checkpoint_value_blob_fkey FOREIGN KEY (blob) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._checkpoint_value
    ADD CONSTRAINT _checkpoint_value_checkpoint_fkey FOREIGN KEY (checkpoint) REFERENCES stepstore._checkpoint(ref) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._checkpoint_write
    ADD CONSTRAINT _checkpoint_write_blob_fkey FOREIGN KEY (blob) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._checkpoint_write
    ADD CONSTRAINT _checkpoint_write_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id);

ALTER TABLE ONLY stepstore._child_session
    ADD CONSTRAINT _child_session_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._fence
    ADD CONSTRAINT _fence_run_fkey FOREIGN KEY (run) REFERENCES stepstore._run(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._graph_run
    ADD CONSTRAINT _graph_run_input_fkey FOREIGN KEY (input) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._graph_run
    ADD CONSTRAINT _graph_run_output_fkey FOREIGN KEY (output) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._graph_run
    ADD CONSTRAINT _graph_run_session_fkey FOREIGN KEY (session) REFERENCES stepstore._session(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._hold
    ADD CONSTRAINT _hold_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE;

ALTER TABLE ONLY stepstore._input_value
    ADD CONSTRAINT _input_value_blob_fkey FOREIGN KEY (blob) REFERENCES stepstore._blob(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._input_value
    ADD CONSTRAINT _input_value_input_fkey FOREIGN KEY (input) REFERENCES stepstore._blob(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._mark
    ADD CONSTRAINT _mark_holder_fkey FOREIGN KEY (holder) REFERENCES stepstore._holder(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._memory_vector
    ADD CONSTRAINT _memory_vector_memory_fkey FOREIGN KEY (memory) REFERENCES stepstore._memory(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._memory_writer
    ADD CONSTRAINT _memory_writer_memory_fkey FOREIGN KEY (memory) REFERENCES stepstore._memory(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._memory_writer
    ADD CONSTRAINT _memory_writer_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE;

ALTER TABLE ONLY stepstore._message
    ADD CONSTRAINT _message_run_key_attempt_fkey FOREIGN KEY (run, key, attempt) REFERENCES stepstore._attempt(run, key, attempt) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._model_call
    ADD CONSTRAINT _model_call_session_fkey FOREIGN KEY (session) REFERENCES stepstore._session(id) ON UPDATE CASCADE;

ALTER TABLE ONLY stepstore._other_store
    ADD CONSTRAINT _other_store_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._piece
    ADD CONSTRAINT _piece_object_fkey FOREIGN KEY (object) REFERENCES stepstore._object(url) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._pruned_label
    ADD CONSTRAINT _pruned_label_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._pruned_workflow
    ADD CONSTRAINT _pruned_workflow_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._pruned_workflow
    ADD CONSTRAINT _pruned_workflow_workflow_fkey FOREIGN KEY (workflow) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._run
    ADD CONSTRAINT _run_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE;

ALTER TABLE ONLY stepstore._run
    ADD CONSTRAINT _run_workflow_fkey FOREIGN KEY (workflow) REFERENCES stepstore._scope(id) ON UPDATE CASCADE;

ALTER TABLE ONLY stepstore._session
    ADD CONSTRAINT _session_id_fkey FOREIGN KEY (id) REFERENCES stepstore._scope(id) ON UPDATE CASCADE;

ALTER TABLE ONLY stepstore._session_reader
    ADD CONSTRAINT _session_reader_workflow_fkey FOREIGN KEY (workflow) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._stream_batch
    ADD CONSTRAINT _stream_batch_blob_fkey FOREIGN KEY (blob) REFERENCES stepstore._blob(id);

ALTER TABLE ONLY stepstore._stream_batch
    ADD CONSTRAINT _stream_batch_stream_fkey FOREIGN KEY (stream) REFERENCES stepstore._stream(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._stream
    ADD CONSTRAINT _stream_run_fkey FOREIGN KEY (run) REFERENCES stepstore._run(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._stream
    ADD CONSTRAINT _stream_session_fkey FOREIGN KEY (session) REFERENCES stepstore._scope(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._task_fence
    ADD CONSTRAINT _task_fence_run_fkey FOREIGN KEY (run) REFERENCES stepstore._graph_run(id) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._thread
    ADD CONSTRAINT _thread_session_fkey FOREIGN KEY (session) REFERENCES stepstore._session(id) ON UPDATE CASCADE ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._tool_call
    ADD CONSTRAINT _tool_call_run_key_attempt_number_fkey FOREIGN KEY (run, key, attempt, number) REFERENCES stepstore._message(run, key, attempt, number) ON DELETE CASCADE;

ALTER TABLE ONLY stepstore._unneeded
    ADD CONSTRAINT _unneeded_blob_fkey FOREIGN KEY (blob) REFERENCES stepstore._blob(id) ON DELETE CASCADE;
