-- Names that start with an underscore are private. Fixed-width columns come first in the large
-- tables, widest first, so that rows carry no padding.

CREATE TABLE stepstore._store (
    id text PRIMARY KEY  -- Named in every claim and S3 key.
);
INSERT INTO stepstore._store VALUES (left(gen_random_uuid()::text, 8));

CREATE TABLE stepstore._namespace (
    name text PRIMARY KEY,
    in_temporal boolean NOT NULL,     -- Temporal may hold claims here.
    has_codec boolean NOT NULL,
    restricts_copy boolean NOT NULL,  -- Some writer redacts `delta` or turns it off.
    identities text[] NOT NULL DEFAULT '{}',  -- Each cluster and namespace UUID seen by this name.
    backfilled_at timestamptz
);

-- A workflow id or a session id. It owns blobs, and the key of their digests.
CREATE TABLE stepstore._scope (
    id bigint PRIMARY KEY,  -- Random, so that a cached id never matches a row with another key.
    digest uuid NOT NULL UNIQUE,
    active_at timestamptz,  -- Set while this is a session. Up to a minute behind.
    key_sealed boolean NOT NULL,
    key bytea NOT NULL,
    namespace text NOT NULL,
    name text NOT NULL,
    exact_name bytea  -- Set where `name` had to be cleaned.
);
CREATE INDEX ON stepstore._scope (namespace, active_at, id) WHERE active_at IS NOT NULL;

-- A body that is kept outside its blob's row, noted before it is written.
CREATE TABLE stepstore._object (
    url text PRIMARY KEY,
    scope bigint NOT NULL,
    size integer NOT NULL,
    noted_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    in_s3 boolean GENERATED ALWAYS AS (starts_with(url, 's3://')) STORED
);

-- The bytes of an object that is not in S3.
CREATE TABLE stepstore._piece (
    object text REFERENCES stepstore._object ON DELETE CASCADE,
    start integer,
    data bytea NOT NULL,
    PRIMARY KEY (object, start)
);
ALTER TABLE stepstore._piece ALTER data SET STORAGE EXTERNAL;

CREATE TABLE stepstore._blob (
    id uuid PRIMARY KEY,  -- HMAC-SHA256 of the content under the scope's key, cut to 128 bits.
    base uuid REFERENCES stepstore._blob,
    scope bigint NOT NULL REFERENCES stepstore._scope,
    stored_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    size integer NOT NULL,
    rank integer NOT NULL,  -- Position in a line of versions, for skip-deltas.
    format smallint NOT NULL,
    sealed boolean NOT NULL,
    body bytea,
    object text REFERENCES stepstore._object,
    CHECK ((body IS NULL) <> (object IS NULL))
) WITH (toast_tuple_target = 8160);
ALTER TABLE stepstore._blob ALTER body SET STORAGE EXTERNAL;
CREATE INDEX ON stepstore._blob (scope);
CREATE INDEX ON stepstore._blob (base) WHERE base IS NOT NULL;
CREATE INDEX ON stepstore._blob (object) WHERE object IS NOT NULL;

-- The blobs that follow `base` in a body's zstd prefix.
CREATE TABLE stepstore._blob_part (
    blob uuid REFERENCES stepstore._blob ON DELETE CASCADE,
    -- Deferred, so that one statement can delete a blob together with its parts.
    part uuid NOT NULL REFERENCES stepstore._blob DEFERRABLE INITIALLY DEFERRED,
    position integer,
    PRIMARY KEY (blob, position)
);
CREATE INDEX ON stepstore._blob_part (part);

-- A workflow run. A session's steps from outside Temporal share one row, with no workflow.
CREATE TABLE stepstore._run (
    id uuid PRIMARY KEY,
    session bigint NOT NULL REFERENCES stepstore._scope,  -- The first that it served.
    workflow bigint REFERENCES stepstore._scope,
    started_at timestamptz NOT NULL,
    closed_at timestamptz,
    reconciled_at timestamptz,
    due_at timestamptz,  -- When to read its history next. Null once that is final.
    leased_until timestamptz,
    reconciled_event bigint NOT NULL DEFAULT 0,
    resume_event bigint NOT NULL DEFAULT 1,  -- The oldest event that is still needed.
    passes integer NOT NULL DEFAULT 0,
    mirror_number integer NOT NULL DEFAULT 0,  -- The fence of WorkflowSaver's writes.
    mirror_task bigint NOT NULL DEFAULT 0,
    all_activities boolean NOT NULL,
    status text NOT NULL DEFAULT 'running',
    workflow_type text
);
CREATE INDEX ON stepstore._run (session);
CREATE INDEX ON stepstore._run (workflow);
CREATE INDEX ON stepstore._run (due_at) WHERE due_at IS NOT NULL;

-- One attempt at one step. An attempt writes only its own row, so none can overwrite another.
--
-- A row is settled once its `pass` is below its run's `passes`. A reconciler pass so confirms all
-- the rows that agree with Temporal by counting up, without writing a second version of each.
CREATE TABLE stepstore._attempt (
    run uuid REFERENCES stepstore._run ON DELETE CASCADE,
    input uuid REFERENCES stepstore._blob,
    result uuid REFERENCES stepstore._blob,  -- Null where `delta` or `error` is the exact value.
    checkpoint_id uuid,
    inherited_from uuid,
    session bigint NOT NULL REFERENCES stepstore._scope,
    started_at timestamptz NOT NULL,
    ended_at timestamptz,
    attempt integer,
    pass integer NOT NULL,
    step integer,
    mirror_number integer,
    rejected boolean NOT NULL DEFAULT false,  -- Temporal accepted another attempt.
    delta_complete boolean NOT NULL,
    key text COLLATE "C",  -- The activity id, then chr(31) and a time if the id may be reused.
    kind text NOT NULL,
    status text NOT NULL,
    graph text,
    node text,
    path text COLLATE "C",
    checkpoint_ns text,
    error text,
    codec_context jsonb,
    usage jsonb,
    delta jsonb,
    PRIMARY KEY (run, key, attempt)
);
ALTER TABLE stepstore._attempt ALTER delta SET STORAGE MAIN;
CREATE INDEX ON stepstore._attempt (session);
CREATE INDEX ON stepstore._attempt (input) WHERE input IS NOT NULL;
CREATE INDEX ON stepstore._attempt (result) WHERE result IS NOT NULL;

CREATE TABLE stepstore._checkpoint (
    ref uuid PRIMARY KEY,  -- A digest of the session, `ns` and `id`.
    document uuid NOT NULL REFERENCES stepstore._blob,
    run uuid,  -- The workflow run that wrote it.
    graph_run uuid,  -- A digest of LangGraph's own run id.
    session bigint NOT NULL REFERENCES stepstore._scope,
    written_at timestamptz NOT NULL,
    mirror_number integer,
    ancestors_needed integer NOT NULL,  -- To rebuild its DeltaChannels.
    ns text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    parent_id text COLLATE "C"
);
CREATE INDEX ON stepstore._checkpoint (session, ns, id);
CREATE INDEX ON stepstore._checkpoint (document);
CREATE INDEX ON stepstore._checkpoint (run) WHERE run IS NOT NULL;
CREATE INDEX ON stepstore._checkpoint (graph_run) WHERE graph_run IS NOT NULL;

-- Pins the channel values that are too large to sit in a checkpoint's document.
CREATE TABLE stepstore._checkpoint_value (
    checkpoint uuid REFERENCES stepstore._checkpoint ON DELETE CASCADE,
    blob uuid REFERENCES stepstore._blob,
    PRIMARY KEY (checkpoint, blob)
);
CREATE INDEX ON stepstore._checkpoint_value (blob);

-- One call of put_writes. Rows are only added, and merged on reading, so that undoing a repeated
-- workflow task is a plain delete. They can arrive before their checkpoint.
CREATE TABLE stepstore._checkpoint_write (
    checkpoint uuid NOT NULL,
    blob uuid NOT NULL REFERENCES stepstore._blob,
    run uuid,
    session bigint NOT NULL REFERENCES stepstore._scope,
    position bigint GENERATED ALWAYS AS IDENTITY,
    mirror_number integer,
    PRIMARY KEY (session, checkpoint, position)
);
CREATE INDEX ON stepstore._checkpoint_write (blob);
CREATE INDEX ON stepstore._checkpoint_write (run) WHERE run IS NOT NULL;

-- A result that `once` recorded.
CREATE TABLE stepstore._call (
    run uuid REFERENCES stepstore._run ON DELETE CASCADE,
    name uuid,
    blob uuid NOT NULL REFERENCES stepstore._blob,
    PRIMARY KEY (run, name)
);
CREATE INDEX ON stepstore._call (blob);

-- Something in Temporal that can hold claims: a run, a schedule or a standalone activity.
CREATE TABLE stepstore._holder (
    id uuid PRIMARY KEY,
    namespace text NOT NULL,
    kind text NOT NULL,
    name_digest uuid NOT NULL,
    name bytea,  -- Kept only while it holds claims, so that an erased id does not come back.
    run_id text NOT NULL,
    schedule uuid,  -- The holder that started it.
    status text NOT NULL,
    closed_at timestamptz,
    read_event bigint NOT NULL
);
CREATE INDEX ON stepstore._holder (name_digest);
CREATE INDEX ON stepstore._holder (schedule) WHERE schedule IS NOT NULL;

CREATE TABLE stepstore._mark (
    holder uuid REFERENCES stepstore._holder ON DELETE CASCADE,
    blob uuid,
    PRIMARY KEY (holder, blob)
);
CREATE INDEX ON stepstore._mark (blob);

-- A blob that an error-free sweep found neither marked nor pinned.
CREATE TABLE stepstore._unneeded (
    blob uuid PRIMARY KEY REFERENCES stepstore._blob ON DELETE CASCADE,
    stored_at timestamptz NOT NULL,  -- The blob's, then. Storing it again voids this row.
    found_at timestamptz NOT NULL
);

-- An S3 object that nothing can point at any more.
CREATE TABLE stepstore._trash (
    url text PRIMARY KEY,
    size integer NOT NULL
);

CREATE TABLE stepstore._tombstone (
    digest uuid PRIMARY KEY,
    removed_at timestamptz NOT NULL
);

-- The workflows of a pruned session, so that erase can find their blobs while any remain.
CREATE TABLE stepstore._pruned_workflow (
    session bigint REFERENCES stepstore._scope ON DELETE CASCADE,
    workflow bigint REFERENCES stepstore._scope ON DELETE CASCADE,
    PRIMARY KEY (session, workflow)
);
CREATE INDEX ON stepstore._pruned_workflow (workflow);

CREATE TABLE stepstore._hold (
    session bigint PRIMARY KEY REFERENCES stepstore._scope,
    placed_at timestamptz NOT NULL DEFAULT now(),
    reason text
);

-- Keeps sweeps apart. A row, since session locks do not survive a transaction pooler.
CREATE TABLE stepstore._lease (
    name text PRIMARY KEY,
    owner uuid NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE TABLE stepstore._log (
    id uuid PRIMARY KEY,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at timestamptz,
    role text NOT NULL DEFAULT current_user,
    action text NOT NULL,
    outcome text NOT NULL DEFAULT 'started',
    details jsonb
);

CREATE TABLE stepstore.model_prices (
    model text PRIMARY KEY,
    input_per_million numeric NOT NULL,
    output_per_million numeric NOT NULL,
    cached_input_per_million numeric
);

-- Every blob that a step, a checkpoint or a recorded call keeps alive.
CREATE VIEW stepstore._pin AS
SELECT input AS blob, session FROM stepstore._attempt WHERE input IS NOT NULL
UNION ALL SELECT result, session FROM stepstore._attempt WHERE result IS NOT NULL
UNION ALL SELECT document, session FROM stepstore._checkpoint
UNION ALL SELECT v.blob, c.session
    FROM stepstore._checkpoint_value v JOIN stepstore._checkpoint c ON c.ref = v.checkpoint
UNION ALL SELECT blob, session FROM stepstore._checkpoint_write
UNION ALL SELECT c.blob, r.session FROM stepstore._call c JOIN stepstore._run r ON r.id = c.run;

CREATE VIEW stepstore._lean AS
SELECT id AS blob, base FROM stepstore._blob WHERE base IS NOT NULL
UNION ALL SELECT blob, part FROM stepstore._blob_part;

CREATE VIEW stepstore._sized_blob AS
SELECT b.id, b.scope, b.size, b.stored_at, o.in_s3,
    coalesce(octet_length(b.body), o.size) AS stored_size
FROM stepstore._blob b LEFT JOIN stepstore._object o ON o.url = b.object;

-- Which runs served which sessions. One workflow can serve several threads.
CREATE VIEW stepstore._session_run AS
SELECT session, id AS run FROM stepstore._run
UNION SELECT session, run FROM stepstore._attempt
UNION SELECT session, run FROM stepstore._checkpoint WHERE run IS NOT NULL;
