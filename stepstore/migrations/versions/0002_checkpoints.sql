-- These let WorkflowSaver notice that Temporal's history has gone back in time.
ALTER TABLE stepstore._run
    ADD mirror_task_at timestamptz,  -- When Temporal started the task in `mirror_task`.
    ADD previous_run uuid,  -- The run that it continues or retries.
    ADD original_run uuid;  -- Its own id or, after a reset, that of the run that was reset.
CREATE INDEX ON stepstore._run (previous_run) WHERE previous_run IS NOT NULL;
