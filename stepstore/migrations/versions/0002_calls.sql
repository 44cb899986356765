-- A call that a LangGraph task made belongs to the task's session, since a later run can resume the
-- task. `checkpoint` is the root graph's checkpoint that the task started from. Both are null for
-- a call that belongs to one activity.
ALTER TABLE stepstore._call
    ADD COLUMN session bigint REFERENCES stepstore._scope ON DELETE CASCADE,
    ADD COLUMN checkpoint text COLLATE "C";
CREATE INDEX ON stepstore._call (session, name) WHERE session IS NOT NULL;

CREATE OR REPLACE VIEW stepstore._pin AS
SELECT input AS blob, session FROM stepstore._attempt WHERE input IS NOT NULL
UNION ALL SELECT result, session FROM stepstore._attempt WHERE result IS NOT NULL
UNION ALL SELECT document, session FROM stepstore._checkpoint
UNION ALL SELECT v.blob, c.session
    FROM stepstore._checkpoint_value v JOIN stepstore._checkpoint c ON c.ref = v.checkpoint
UNION ALL SELECT blob, session FROM stepstore._checkpoint_write
UNION ALL SELECT blob, session FROM stepstore._call WHERE session IS NOT NULL
UNION ALL SELECT c.blob, r.session FROM stepstore._call c JOIN stepstore._run r ON r.id = c.run
    WHERE c.session IS NULL;

-- When `adelete_thread` last deleted the session's content.
ALTER TABLE stepstore._scope ADD COLUMN cleared_at timestamptz;

-- Temporal's history still has a deleted thread's activities, and the reconciler or a late worker
-- would write them again. Both insert or upsert, so this covers every writer, also of an older
-- release. The lock waits for a deletion that is under way.
CREATE FUNCTION stepstore._leave_out_deleted_content() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.started_at < (SELECT cleared_at FROM stepstore._scope WHERE id = NEW.session FOR KEY SHARE)
    THEN
        NEW.delta = NULL;
        NEW.delta_complete = false;
        NEW.input = NULL;
        NEW.result = NULL;
        NEW.error = split_part(NEW.error, ': ', 1);
        NEW.status = replace(NEW.status, 'interrupted', 'cancelled');
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER leave_out_deleted_content BEFORE INSERT ON stepstore._attempt
FOR EACH ROW WHEN (NEW.kind = 'activity') EXECUTE FUNCTION stepstore._leave_out_deleted_content();
