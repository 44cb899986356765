ALTER TABLE stepstore._namespace
    -- As `identities`, of clients that connected. Only those that went on to write are binding.
    ADD COLUMN visitors text[] NOT NULL DEFAULT '{}',
    ADD COLUMN on_cloud boolean NOT NULL DEFAULT false,  -- A client reached it on Temporal Cloud.
    ADD COLUMN has_export boolean,  -- Whether a History Export needs the blobs. Null until stated.
    ADD COLUMN unused text[] NOT NULL DEFAULT '{}';  -- Kinds of holder, as the user has stated.

-- Revision 0001 took a connection for a write.
UPDATE stepstore._namespace n SET in_temporal = false, visitors = identities, identities = '{}'
WHERE identities <> '{}'
    AND NOT EXISTS (SELECT FROM stepstore._scope WHERE namespace = n.name)
    AND NOT EXISTS (SELECT FROM stepstore._holder WHERE namespace = n.name AND name IS NOT NULL);

-- Tells the event at `read_event` from one that takes its id after a restore or a failover.
ALTER TABLE stepstore._holder ADD COLUMN read_event_stamp text;
