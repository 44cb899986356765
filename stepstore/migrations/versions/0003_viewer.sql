-- database/tables.py says what each table and column is for.

ALTER TABLE _thread ADD early_ends jsonb;

CREATE TABLE _sign_out (
    id uuid PRIMARY KEY,
    expires_at timestamptz NOT NULL
);
