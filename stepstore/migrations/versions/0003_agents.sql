-- Which agent a step or a model call belongs to. database/tables.py explains the columns.

ALTER TABLE _attempt ADD agent text, ADD details uuid REFERENCES _blob;
CREATE INDEX ON _attempt (details) WHERE details IS NOT NULL;
ALTER TABLE _model_call ADD agent text;
