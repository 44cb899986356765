-- database/tables.py says what each table and column is for.

-- Code whose newest revision is this one, or a later one, may use the schema. A revision that only
-- adds leaves the row alone. Every release reads this table, so its form never changes.
CREATE TABLE _compatibility (oldest_revision text PRIMARY KEY);
INSERT INTO _compatibility VALUES ('0002');

-- The public views still read these. They are dropped once those have been replaced.
ALTER VIEW _judged RENAME TO _old_judged;
ALTER VIEW _session RENAME TO _old_session;
ALTER VIEW _run_summary RENAME TO _old_run_summary;

ALTER VIEW _lean RENAME TO _blob_dependency;
ALTER TABLE _scope RENAME key_sealed TO key_encoded;
ALTER TABLE _blob RENAME sealed TO encoded;
ALTER TABLE _blob RENAME rank TO version_number;
ALTER TABLE _attempt RENAME mirror_number TO write_sequence;
ALTER TABLE _checkpoint RENAME mirror_number TO write_sequence;
ALTER TABLE _checkpoint_write RENAME mirror_number TO write_sequence;

ALTER TABLE _namespace
    ADD compared_at timestamptz,
    ADD visitors text[] NOT NULL DEFAULT '{}',
    ADD on_cloud boolean NOT NULL DEFAULT false,
    ADD has_export boolean,
    ADD unused text[] NOT NULL DEFAULT '{}';
-- Revision 0001 took a connection for a write.
UPDATE _namespace n SET in_temporal = false, visitors = identities, identities = '{}'
WHERE identities <> '{}'
    AND NOT EXISTS (SELECT FROM _scope WHERE namespace = n.name)
    AND NOT EXISTS (SELECT FROM _holder WHERE namespace = n.name AND name IS NOT NULL);

CREATE TABLE _session (
    id bigint PRIMARY KEY REFERENCES _scope ON UPDATE CASCADE,
    active_at timestamptz NOT NULL,
    loaded_at timestamptz,
    cleared_at timestamptz,
    namespace text NOT NULL
);
INSERT INTO _session (id, active_at, namespace)
SELECT id, active_at, namespace FROM _scope WHERE active_at IS NOT NULL;
CREATE INDEX ON _session (namespace, active_at, id);

CREATE TABLE _session_reader (
    session uuid,
    workflow bigint REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    PRIMARY KEY (session, workflow)
);
CREATE INDEX ON _session_reader (workflow);

ALTER TABLE _run
    ADD reconciled_event_at timestamptz,
    ADD only_loaded boolean NOT NULL DEFAULT false,
    DROP CONSTRAINT _run_session_fkey,
    DROP CONSTRAINT _run_workflow_fkey,
    ADD FOREIGN KEY (session) REFERENCES _scope ON UPDATE CASCADE,
    ADD FOREIGN KEY (workflow) REFERENCES _scope ON UPDATE CASCADE;
ALTER TABLE _attempt
    DROP CONSTRAINT _attempt_session_fkey,
    ADD FOREIGN KEY (session) REFERENCES _scope ON UPDATE CASCADE;
ALTER TABLE _hold
    DROP CONSTRAINT _hold_session_fkey,
    ADD FOREIGN KEY (session) REFERENCES _scope ON UPDATE CASCADE;
ALTER TABLE _pruned_workflow
    DROP CONSTRAINT _pruned_workflow_session_fkey,
    DROP CONSTRAINT _pruned_workflow_workflow_fkey,
    ADD FOREIGN KEY (session) REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    ADD FOREIGN KEY (workflow) REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE;

-- A hold on the id of a workflow protected nothing, so it passes to the sessions that it served.
WITH served AS (
    SELECT DISTINCT h.session AS workflow, served.session, h.placed_at, h.reason
    FROM _hold h JOIN _scope w ON w.id = h.session, LATERAL (
        SELECT session FROM _session_run
        WHERE run = ANY (ARRAY(SELECT id FROM _run WHERE workflow = w.id))
        UNION SELECT session FROM _pruned_workflow WHERE workflow = w.id
    ) served
    WHERE w.active_at IS NULL AND served.session <> w.id
), passed AS (
    INSERT INTO _hold (session, placed_at, reason)
    SELECT session, placed_at, reason FROM served ORDER BY placed_at ON CONFLICT DO NOTHING
)
DELETE FROM _hold
WHERE session IN (SELECT workflow FROM served) AND session NOT IN (SELECT session FROM served);

CREATE TABLE _fence (
    run uuid PRIMARY KEY REFERENCES _run ON DELETE CASCADE,
    previous_run uuid,
    original_run uuid,
    task bigint NOT NULL,
    task_at timestamptz,
    write_sequence integer NOT NULL
);
CREATE INDEX ON _fence (previous_run) WHERE previous_run IS NOT NULL;
-- Revision 0001 kept no task time, but a run's checkpoints bear workflow time.
INSERT INTO _fence (run, task, write_sequence, task_at)
SELECT id, mirror_task, mirror_number,
    (SELECT max(written_at) FROM _checkpoint WHERE run = r.id AND write_sequence > 0)
FROM _run r WHERE mirror_number > 0 OR mirror_task > 0;
ALTER TABLE _run DROP mirror_number, DROP mirror_task;

ALTER TABLE _call
    ADD session bigint REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    ADD checkpoint text COLLATE "C";
CREATE INDEX ON _call (session, name) WHERE session IS NOT NULL;

ALTER TABLE _holder ADD read_event_stamp text, ADD is_idle boolean NOT NULL DEFAULT false;

ALTER TABLE _trash ADD keep_until timestamptz;

CREATE TABLE _stepless_run (
    id uuid PRIMARY KEY,
    seen_at timestamptz NOT NULL DEFAULT now(),
    closed boolean NOT NULL
);

CREATE INDEX ON _scope USING hash (name);
CREATE INDEX _run_id_text ON _run ((CASE WHEN workflow IS NOT NULL THEN CAST(id AS text) END));
CREATE INDEX ON _attempt (started_at);

CREATE TABLE _log_key (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    key bytea NOT NULL DEFAULT uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())
);
INSERT INTO _log_key (only_row) SELECT true FROM _log LIMIT 1;

-- Temporal's history still has a deleted thread's activities, and the reconciler or a late worker
-- would write them again. Both insert or upsert, so this covers every writer.
CREATE FUNCTION _leave_out_deleted_content() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM FROM _scope WHERE id = NEW.session FOR KEY SHARE;  -- Waits for a deletion under way.
    IF NEW.started_at < (SELECT cleared_at FROM _session WHERE id = NEW.session) THEN
        NEW.delta = NULL;
        NEW.delta_complete = false;
        NEW.messages = NULL;
        NEW.message_copies = NULL;
        NEW.input = NULL;
        NEW.result = NULL;
        NEW.error = split_part(NEW.error, ': ', 1);
        NEW.status = replace(NEW.status, 'interrupted', 'cancelled');
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER leave_out_deleted_content BEFORE INSERT ON _attempt
FOR EACH ROW WHEN (NEW.kind = 'activity' OR NEW.input IS NOT NULL)
EXECUTE FUNCTION _leave_out_deleted_content();

-- Labels, messages and search. history_sink/messages/entries.py explains the two jsonb arrays.

ALTER TABLE _session
    ADD labels jsonb NOT NULL DEFAULT '{}',
    ADD label_sources jsonb NOT NULL DEFAULT '{}',
    ADD unread_before timestamptz DEFAULT now();
ALTER TABLE _session ALTER unread_before DROP DEFAULT;
CREATE INDEX ON _session USING gin (labels jsonb_path_ops) WITH (fastupdate = off);

CREATE TABLE _pruned_label (
    session bigint PRIMARY KEY REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    labels jsonb NOT NULL,
    label_sources jsonb NOT NULL
);
CREATE INDEX ON _pruned_label USING gin (labels jsonb_path_ops) WITH (fastupdate = off);

ALTER TABLE _attempt ADD messages jsonb, ADD message_copies jsonb;

-- A database in the C locale knows letters and their case only in ASCII.
DO $$
BEGIN
    EXECUTE 'CREATE COLLATION _unicode FROM pg_catalog.' || quote_ident(coalesce((
        SELECT collname FROM pg_collation, array_position(
            ARRAY['pg_c_utf8', 'und-x-icu', 'C.utf8', 'en_US.utf8', 'en_US.UTF-8'],
            CAST(collname AS text) COLLATE "default") preference
        WHERE preference IS NOT NULL AND collnamespace = CAST('pg_catalog' AS regnamespace)
        ORDER BY preference LIMIT 1), 'C'));
END $$;

-- As search compares it. Keyboards also differ in their apostrophe, and in how they write an accent.
CREATE FUNCTION _folded(given text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE SET search_path FROM CURRENT AS $$
BEGIN
    IF given IS NOT NORMALIZED THEN
        given = normalize(given);
    END IF;
    RETURN lower(replace(given, chr(8217), chr(39)) COLLATE _unicode);
END $$;

CREATE FUNCTION _message_of(delta jsonb, copy jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN copy ? 'm' THEN nullif(copy -> 'm', 'null') WHEN copy IS NOT NULL
    THEN delta #> CAST(coalesce(copy ->> 'a', '{messages,0}') AS text[]) END;

CREATE FUNCTION _text_of(message jsonb, copy jsonb, separator text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
BEGIN
    IF NOT copy ? 't' THEN
        RETURN coalesce(message ->> 'content', '');
    END IF;
    RETURN array_to_string(ARRAY(
        SELECT message #>> CAST(path AS text[]) FROM jsonb_array_elements_text(copy -> 't') path
    ), separator);
END $$;

-- The planner expects 100 rows or more of a built-in function, and would then compile each query.
CREATE FUNCTION _entries_of(messages jsonb, copies jsonb)
RETURNS TABLE (n int, entry jsonb, copy jsonb) LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE ROWS 1 AS $$
BEGIN
    messages = messages #> '{}';  -- This unpacks it once, and not once for each message.
    copies = copies #> '{}';
    FOR i IN 0 .. coalesce(jsonb_array_length(messages), 0) - 1 LOOP
        n = i;
        entry = messages -> i;
        copy = copies -> i;
        RETURN NEXT;
    END LOOP;
END $$;

-- A message's tool calls, from each form that history_sink/messages/forms.py reads.
CREATE FUNCTION _calls_of(message jsonb, copy jsonb, calls int)
RETURNS TABLE (number int, id text, name text, arguments jsonb)
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE ROWS 1 AS $$
DECLARE
    one jsonb;
BEGIN
    FOR i IN 0 .. coalesce(calls, 0) - 1 LOOP
        one = CASE WHEN copy ? 'c' THEN message #> CAST(copy -> 'c' ->> i AS text[])
            ELSE message -> 'tool_calls' -> i END;
        number = i;
        id = coalesce(one ->> 'call_id', one ->> 'tool_call_id', one ->> 'toolUseId', one ->> 'id');
        name = coalesce(one #>> '{function,name}', one ->> 'name', one ->> 'tool_name');
        arguments = coalesce(
            one #> '{function,arguments}', one -> 'args', one -> 'arguments', one -> 'input');
        RETURN NEXT;
    END LOOP;
END $$;

-- OpenAI's arguments are JSON in a string, and a model may get it wrong.
CREATE FUNCTION _parsed(arguments jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF jsonb_typeof(arguments) <> 'string' THEN
        RETURN arguments;
    END IF;
    BEGIN
        RETURN CAST(arguments #>> '{}' AS jsonb);
    EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
        RETURN arguments;
    END;
END $$;

-- All that search sees of a row, in lower case. A resume value has no messages, and is seen whole.
CREATE FUNCTION _searchable(delta jsonb, messages jsonb, copies jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE COST 5000 SET search_path FROM CURRENT AS $$
DECLARE
    parts text[] = CASE WHEN messages IS NULL THEN ARRAY[delta #>> '{}'] END;
    copy jsonb;
    message jsonb;
    whole text;
BEGIN
    -- This unpacks each value once, and not once for each message.
    delta = delta #> '{}';
    messages = messages #> '{}';
    copies = copies #> '{}';
    FOR i IN 0 .. coalesce(jsonb_array_length(copies), 0) - 1 LOOP
        copy = copies -> i;
        message = _message_of(delta, copy);
        parts = array_append(parts, concat_ws(' ', _text_of(message, copy, ' '), copy ->> 'w'));
        IF messages -> i ? 'c' THEN
            parts = array_append(parts, (
                SELECT string_agg(concat_ws(' ', name, arguments #>> '{}'), ' ')
                FROM _calls_of(message, copy, jsonb_array_length(messages -> i -> 'c'))));
        END IF;
    END LOOP;
    -- The limit keeps a step's write quick.
    whole = left(array_to_string(parts, ' '), 1000000);
    -- Text is often JSON, where an escape would cling to the next word or hide a letter.
    IF strpos(whole, chr(92)) > 0 THEN
        whole = whole || ' ' || unistr(regexp_replace(
            whole, '\\(?!u(?!000|[dD][89a-fA-F])[0-9a-fA-F]{4})[nrt]?', ' ', 'g'));
    END IF;
    RETURN _folded(whole);
END $$;

-- Chinese, Japanese and Thai have no spaces, so each of their characters is a word.
CREATE FUNCTION _words(lowered text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 5000 SET search_path FROM CURRENT AS $$
BEGIN
    IF octet_length(lowered) > length(lowered) THEN
        lowered = regexp_replace(lowered, '[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]', ' \& ', 'g');
    END IF;
    RETURN ARRAY(
        SELECT left(word, 40) FROM regexp_split_to_table(lowered COLLATE _unicode, '[\W_]+') word
        WHERE word <> '');
END $$;

-- The words are kept in this index alone, so they go wherever `delta` goes. A pending list would
-- take several times the room, and ANALYZE would split thousands of messages again.
CREATE INDEX _attempt_words_idx ON _attempt
USING gin ((_words(_searchable(delta, messages, message_copies)) COLLATE "C"))
WITH (fastupdate = off) WHERE message_copies IS NOT NULL;
ALTER INDEX _attempt_words_idx ALTER 1 SET STATISTICS 0;

-- Any part of an id is found by the runs of three characters that it has.
CREATE FUNCTION _trigrams(given text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 1000 SET search_path FROM CURRENT AS $$
DECLARE
    letters text[] = string_to_array(_folded(given), NULL);
BEGIN
    RETURN ARRAY(
        SELECT a || b || c FROM unnest(letters, letters[2:], letters[3:]) run (a, b, c)
        WHERE c IS NOT NULL);
END $$;
CREATE INDEX _scope_trigrams_idx ON _scope USING gin ((_trigrams(name) COLLATE "C"))
WITH (fastupdate = off);

-- A label is found by its value, or as key=value.
CREATE FUNCTION _label_terms(labels jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 1000 SET search_path FROM CURRENT AS $$
BEGIN
    RETURN ARRAY(
        SELECT _folded(term) FROM jsonb_each_text(labels), unnest(ARRAY[value, key || '=' || value]) term);
END $$;
CREATE INDEX _session_label_terms_idx ON _session USING gin ((_label_terms(labels) COLLATE "C"))
WITH (fastupdate = off) WHERE labels <> '{}';

-- Model calls and prices.

CREATE TABLE _model_call (
    mark bigint,
    session bigint REFERENCES _session ON UPDATE CASCADE,
    called_at timestamptz NOT NULL,
    input_tokens bigint,
    output_tokens bigint,
    cache_read_tokens bigint,
    cache_write_tokens bigint,
    cache_write_1h_tokens bigint,
    output_reasoning_tokens bigint,
    calls bigint,
    nonce integer,
    attempt integer,
    run uuid,
    failed boolean,
    key text COLLATE "C",
    graph text,
    node text,
    namespace text,
    model text,
    provider text,
    service_tier text,
    list_cost numeric,
    PRIMARY KEY (mark, nonce)
);

-- Revision 0001 kept a list of responses in each attempt's row, and this was its rule for which of
-- them count. The lists stay, since `attempts.tokens` also showed those that do not.
WITH seen AS (
    SELECT a.session, a.run, a.key, a.attempt, a.graph, a.node,
        coalesce(a.ended_at, a.started_at) AS called_at, u.*,
        row_number() OVER (PARTITION BY a.session, u.id ORDER BY a.ended_at, a.pass DESC) AS nth,
        first_value(u.id) OVER alike AS first_id,
        first_value(a.node) OVER alike AS first_node,
        first_value(coalesce(a.checkpoint_id::text, a.key)) OVER alike
            = coalesce(a.checkpoint_id::text, a.key) AS in_first_superstep
    FROM _old_judged a,
        jsonb_to_recordset(a.usage)
            AS u(id text, print text, model text, "in" bigint, "out" bigint, cached bigint)
    WHERE a.usage IS NOT NULL AND a.counts AND a.inherited_from IS NULL
    WINDOW alike AS (PARTITION BY a.session, u.print ORDER BY a.ended_at, a.pass DESC)
)
INSERT INTO _model_call (mark, nonce, session, run, key, attempt, graph, node, called_at, failed,
    model, input_tokens, output_tokens, cache_read_tokens)
SELECT CAST(CAST('x' || coalesce(id, print) AS bit(64)) AS bigint),
    row_number() OVER (PARTITION BY coalesce(id, print)), session, run, key, attempt, graph, node,
    called_at, false, model, "in", "out", nullif(cached, 0)
FROM seen
WHERE session IN (SELECT id FROM _session) AND CASE
    WHEN id IS NOT NULL THEN nth = 1 AND first_id IS NOT NULL
    ELSE first_id IS NULL AND first_node = node AND in_first_superstep END;

CREATE INDEX ON _model_call (session, run, key);
CREATE INDEX ON _model_call (called_at);
CREATE INDEX _model_call_day_idx ON _model_call (CAST(timezone('UTC', called_at) AS date));

ALTER TABLE model_prices ADD cache_write_per_million numeric, ADD cache_write_1h_per_million numeric;

CREATE TABLE _price_currency (code varchar(3));
ALTER TABLE _price_currency REPLICA IDENTITY FULL;
-- Revision 0001 took prices in any one currency.
INSERT INTO _price_currency SELECT NULL FROM model_prices LIMIT 1;

-- Statuses.

CREATE TABLE _thread (
    session bigint PRIMARY KEY REFERENCES _session ON UPDATE CASCADE ON DELETE CASCADE,
    changed_at timestamptz NOT NULL,
    run uuid,
    write_sequence integer,
    status text NOT NULL,
    next_nodes text[] NOT NULL,
    error text
);
CREATE INDEX ON _thread (run) WHERE run IS NOT NULL;
CREATE INDEX ON _thread (session) WHERE status = 'waiting';

ALTER TABLE _run ADD error text, ADD left_question boolean NOT NULL DEFAULT false;
CREATE INDEX ON _run (session) WHERE left_question;
UPDATE _run SET left_question = true WHERE id IN (
    SELECT run FROM _attempt asked WHERE status = 'interrupted' AND NOT EXISTS (
        SELECT FROM _attempt later
        WHERE later.session = asked.session AND later.started_at > asked.started_at
            AND later.kind <> 'update' AND later.checkpoint_id IS DISTINCT FROM asked.checkpoint_id
    )
);

-- Compiled graphs and their streams.

CREATE TABLE _input_value (
    input uuid REFERENCES _blob ON DELETE CASCADE,
    blob uuid REFERENCES _blob ON DELETE CASCADE,
    PRIMARY KEY (input, blob)
);
CREATE INDEX ON _input_value (blob);

CREATE TABLE _stream (
    id uuid PRIMARY KEY,
    run uuid NOT NULL REFERENCES _run ON DELETE CASCADE,
    session bigint NOT NULL REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    keep interval NOT NULL,
    length integer NOT NULL DEFAULT 0,
    counts jsonb NOT NULL DEFAULT '{}'
);
CREATE INDEX ON _stream (run);
CREATE INDEX ON _stream (session);

CREATE TABLE _stream_batch (
    stream uuid REFERENCES _stream ON DELETE CASCADE,
    blob uuid NOT NULL REFERENCES _blob,
    activity uuid,
    position integer,
    attempt integer,
    number integer,
    PRIMARY KEY (stream, position)
);
CREATE UNIQUE INDEX ON _stream_batch (stream, activity, attempt, number) WHERE activity IS NOT NULL;
CREATE INDEX ON _stream_batch (blob);
