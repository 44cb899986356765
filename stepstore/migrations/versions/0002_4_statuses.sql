-- database/tables.py says what each table and column is for.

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
