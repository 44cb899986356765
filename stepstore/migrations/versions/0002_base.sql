-- Code whose newest revision is this one, or a later one, may use the schema. A revision that only
-- adds leaves the row alone. Every release reads this table, so its form never changes.
CREATE TABLE stepstore._compatibility (
    oldest_revision text PRIMARY KEY
);
INSERT INTO stepstore._compatibility VALUES ('0002');

-- The time of the event `reconciled_event`. Another time there means that the history went back.
ALTER TABLE stepstore._run ADD reconciled_event_at timestamptz;
-- When a worker last compared Temporal's open runs with the closed ones here.
ALTER TABLE stepstore._namespace ADD compared_at timestamptz;
