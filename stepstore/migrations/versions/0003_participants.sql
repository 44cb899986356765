-- A session's first user and tenant stand, and later ones are its participants.

ALTER TABLE _session ADD participants jsonb NOT NULL DEFAULT '[]';
ALTER TABLE _pruned_label ADD participants jsonb NOT NULL DEFAULT '[]';

-- Each half has its statuses as constants. So for status = 'waiting' the planner drops the second,
-- and only the sessions that may be waiting are summed up.
CREATE OR REPLACE VIEW sessions AS
SELECT namespace, session_id, listed AS status, graphs, started_at, last_active_at,
    runs, steps, failed_steps, checkpoints, forks, held, labels, error,
    (SELECT participants FROM _session WHERE id = halves.id) AS participants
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
COMMENT ON COLUMN sessions.participants IS 'Each other user_id and tenant_id that a call has brought, as an object of one label.';
