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
