-- Labels, messages and search. history_sink/messages/entries.py explains the two jsonb arrays.

ALTER TABLE _session
    ADD labels jsonb NOT NULL DEFAULT '{}',
    ADD label_sources jsonb NOT NULL DEFAULT '{}',
    ADD unread_before timestamptz DEFAULT now();
ALTER TABLE _session ALTER unread_before DROP DEFAULT;
CREATE INDEX ON _session USING gin (labels jsonb_path_ops) WITH (fastupdate = off);

CREATE TABLE _pruned_label (
    session bigint PRIMARY KEY REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    labels jsonb NOT NULL
);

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

CREATE FUNCTION _lower(given text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN lower(given COLLATE _unicode);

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
        id = coalesce(one ->> 'call_id', one ->> 'tool_call_id', one ->> 'id');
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
    RETURN _lower(whole);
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
