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
