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
