-- A role that may use the blobs is a worker's or a job's, and gets the same on what is new here.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT CAST(new.oid AS regclass) AS relation, acl.privilege_type,
            CASE WHEN acl.grantee = 0 THEN 'PUBLIC' ELSE CAST(CAST(acl.grantee AS regrole) AS text) END AS role
        FROM pg_class blob, aclexplode(blob.relacl) acl, pg_class new
        WHERE blob.oid = CAST('_blob' AS regclass) AND acl.grantee <> new.relowner
            AND new.relnamespace = blob.relnamespace AND new.relkind IN ('r', 'v')
            -- This revision updated `_compatibility`, and made `_graph_run` first.
            AND new.xmin = (SELECT xmin FROM _compatibility) AND new.oid >= CAST('_graph_run' AS regclass)
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', granted.privilege_type, granted.relation, granted.role);
    END LOOP;
END $$;
