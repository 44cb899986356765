ALTER TABLE _model_call ADD graph_run uuid;
CREATE INDEX ON _model_call (graph_run) WHERE graph_run IS NOT NULL;

-- A call keeps all that it is billed for, so that a price which comes later leaves nothing out.
ALTER TABLE _model_call ADD other_counts jsonb, ADD tool_uses bigint, ADD tool_list_cost numeric;
ALTER TABLE model_prices ADD per_tool_use numeric;
COMMENT ON COLUMN model_prices.per_tool_use IS 'The price of one use of a hosted tool, such as a web search. Null means its list price.';

CREATE OR REPLACE VIEW _priced_call AS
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
        + CASE
            WHEN c.tool_uses IS NULL THEN 0
            WHEN p.per_tool_use IS NOT NULL THEN c.tool_uses * p.per_tool_use
            WHEN NOT EXISTS (SELECT FROM _price_currency WHERE code IS DISTINCT FROM 'USD')
                THEN c.tool_list_cost
            END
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
