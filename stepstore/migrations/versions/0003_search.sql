-- A GIN index never forgets a key, not even after a vacuum. So search indexes only buckets: a few
-- bits of a digest, which countless words share. A query then checks the row itself.

DROP INDEX _scope_trigrams_idx, _session_label_terms_idx;
DROP FUNCTION _trigrams;

-- For ids and labels. conversations/words.py folds the words of messages.
CREATE OR REPLACE FUNCTION _folded(given text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE SET search_path FROM CURRENT AS $$
BEGIN
    IF octet_length(given) = length(given) THEN
        RETURN lower(given COLLATE "C");
    END IF;
    -- `lower` keeps the sharp s and the final sigma, and may give a capital I's dot a mark of its own.
    RETURN replace(replace(
        translate(lower(normalize(given, NFKC) COLLATE _unicode), chr(8217) || chr(962), chr(39) || chr(963)),
        chr(223), 'ss'), 'i' || chr(775), 'i');
END $$;

CREATE FUNCTION _buckets(terms text[]) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 1000 AS $$
BEGIN
    RETURN ARRAY(SELECT hashtext(term COLLATE "C") & 8191 FROM unnest(terms) term);
END $$;

CREATE INDEX _session_label_buckets_idx ON _session USING gin (_buckets(_label_terms(labels)))
WITH (fastupdate = off) WHERE labels <> '{}';

-- Any part of an id is found by the runs of three characters that it has.
CREATE FUNCTION _name_buckets(given text) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 1000 SET search_path FROM CURRENT AS $$
DECLARE
    letters text[] = string_to_array(_folded(given), NULL);
BEGIN
    RETURN _buckets(ARRAY(
        SELECT a || b || c FROM unnest(letters, letters[2:], letters[3:]) run (a, b, c)
        WHERE c IS NOT NULL));
END $$;
CREATE INDEX _scope_name_buckets_idx ON _scope USING gin (_name_buckets(name)) WITH (fastupdate = off);

-- A negative digest stands for two words together, which are found by their own.
CREATE FUNCTION _word_buckets(words int[]) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE COST 1000 AS $$
BEGIN
    RETURN ARRAY(SELECT word & 4095 FROM unnest(words) word WHERE word >= 0);
END $$;
-- A pending list would take several times the room, and ANALYZE would read every array again.
CREATE INDEX _attempt_word_buckets_idx ON _attempt USING gin (_word_buckets(words))
WITH (fastupdate = off) WHERE words IS NOT NULL;
ALTER INDEX _attempt_word_buckets_idx ALTER 1 SET STATISTICS 0;
