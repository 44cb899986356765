-- database/tables.py says what each table and column is for.

CREATE TABLE _api_key (
    namespace text PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    document bytea NOT NULL
);

CREATE TABLE _api_thread (
    session bigint PRIMARY KEY REFERENCES _session ON UPDATE CASCADE ON DELETE CASCADE,
    id uuid NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    is_temporary boolean NOT NULL,
    namespace text NOT NULL,
    terms text[] NOT NULL,
    document bytea
);
CREATE UNIQUE INDEX ON _api_thread (namespace, id);
CREATE INDEX ON _api_thread (namespace, updated_at) WHERE document IS NOT NULL;
CREATE INDEX ON _api_thread USING gin (_buckets(terms)) WITH (fastupdate = off);

CREATE TABLE _api_run (
    id uuid PRIMARY KEY,
    assistant uuid NOT NULL,
    session bigint NOT NULL REFERENCES _api_thread ON UPDATE CASCADE ON DELETE CASCADE,
    created_at timestamptz NOT NULL DEFAULT now(),
    due_at timestamptz,
    tries integer NOT NULL DEFAULT 0,
    graph text NOT NULL,
    chores text[] NOT NULL,
    outcome text,
    document bytea NOT NULL,
    call bytea
);
CREATE INDEX ON _api_run (session, created_at);
CREATE INDEX ON _api_run (session) WHERE call IS NOT NULL;
CREATE INDEX ON _api_run (due_at) WHERE due_at IS NOT NULL;

CREATE TABLE _api_assistant (
    namespace text,
    id uuid,
    made_by uuid,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    version integer NOT NULL,
    terms text[] NOT NULL,
    PRIMARY KEY (namespace, id)
);
CREATE INDEX ON _api_assistant USING gin (_buckets(terms)) WITH (fastupdate = off);

CREATE TABLE _api_assistant_version (
    namespace text,
    id uuid,
    version integer,
    created_at timestamptz NOT NULL DEFAULT now(),
    document bytea NOT NULL,
    PRIMARY KEY (namespace, id, version),
    FOREIGN KEY (namespace, id) REFERENCES _api_assistant ON DELETE CASCADE
);

CREATE TABLE _api_cron (
    id uuid PRIMARY KEY,
    assistant uuid NOT NULL,
    thread uuid,
    runs_as uuid,
    session bigint REFERENCES _api_thread ON UPDATE CASCADE ON DELETE CASCADE,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    next_at timestamptz,
    end_time timestamptz,
    is_enabled boolean NOT NULL,
    namespace text NOT NULL,
    graph text NOT NULL,
    terms text[] NOT NULL,
    document bytea NOT NULL
);
CREATE INDEX ON _api_cron (next_at) WHERE is_enabled;
CREATE INDEX ON _api_cron (session) WHERE session IS NOT NULL;
