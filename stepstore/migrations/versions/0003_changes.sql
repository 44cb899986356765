-- When each step last changed, so that an export can go on from a cursor.

ALTER TABLE _attempt ADD changed_at timestamptz NOT NULL DEFAULT now();
ALTER TABLE _attempt ALTER changed_at SET DEFAULT clock_timestamp();
-- Only recent changes are asked for, and they lie in few pages. A B-tree would cost each step 40 bytes.
CREATE INDEX ON _attempt USING brin (changed_at) WITH (autosummarize = on);

-- An exported step bears its session's labels.
ALTER TABLE _session ADD changed_at timestamptz;
CREATE INDEX ON _session (changed_at) WHERE changed_at IS NOT NULL;

CREATE FUNCTION _note_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.changed_at = clock_timestamp();
    RETURN NEW;
END $$;
CREATE TRIGGER note_change BEFORE UPDATE ON _attempt FOR EACH ROW
WHEN ((OLD.status, OLD.rejected, OLD.started_at, OLD.ended_at, OLD.error, OLD.result, OLD.delta)
    IS DISTINCT FROM (NEW.status, NEW.rejected, NEW.started_at, NEW.ended_at, NEW.error, NEW.result, NEW.delta))
EXECUTE FUNCTION _note_change();
CREATE TRIGGER note_change BEFORE UPDATE OF labels ON _session FOR EACH ROW
WHEN (OLD.labels <> NEW.labels) EXECUTE FUNCTION _note_change();
