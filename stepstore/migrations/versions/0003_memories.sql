-- The items of the LangGraph Store. Their indexes hold only digests, because the inner pages of a
-- B-tree keep keys that were deleted long ago.

CREATE TABLE _memory (
    id uuid PRIMARY KEY,
    created_at timestamptz NOT NULL,
    updated_at timestamptz NOT NULL,
    expires_at timestamptz,
    ttl interval,
    vector_count integer NOT NULL,
    path_digest bytea NOT NULL,
    namespace text NOT NULL,
    path text[] COLLATE "C" NOT NULL,
    key text NOT NULL,
    body bytea NOT NULL,
    plain_copy jsonb,
    encoded_vectors bytea
);
CREATE INDEX ON _memory (path_digest);
CREATE INDEX ON _memory (path_digest) WHERE plain_copy IS NULL;
CREATE INDEX ON _memory (expires_at) WHERE expires_at IS NOT NULL;
-- The planner's statistics would keep samples of erased items.
ALTER TABLE _memory ALTER path SET STATISTICS 0, ALTER key SET STATISTICS 0,
    ALTER body SET STATISTICS 0, ALTER plain_copy SET STATISTICS 0;

-- An embedding is an array, so that only a search by meaning needs pgvector.
CREATE TABLE _memory_vector (
    memory uuid REFERENCES _memory ON DELETE CASCADE,
    position integer,
    dims integer NOT NULL,
    embedding real[] NOT NULL,
    PRIMARY KEY (memory, position)
) WITH (toast_tuple_target = 8160);
ALTER TABLE _memory_vector ALTER embedding SET STORAGE EXTERNAL, ALTER embedding SET STATISTICS 0;

CREATE TABLE _memory_writer (
    memory uuid REFERENCES _memory ON DELETE CASCADE,
    writer uuid,
    session bigint REFERENCES _scope ON UPDATE CASCADE,
    PRIMARY KEY (memory, writer)
);
CREATE INDEX ON _memory_writer (writer);
CREATE INDEX ON _memory_writer (session) WHERE session IS NOT NULL;

CREATE TABLE _other_store (
    session bigint REFERENCES _scope ON UPDATE CASCADE ON DELETE CASCADE,
    class_name text,
    PRIMARY KEY (session, class_name)
);
