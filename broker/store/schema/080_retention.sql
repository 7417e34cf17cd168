-- The audit rows up to this one have had their facts removed by age.
CREATE TABLE audit_blanked (seq BIGINT NOT NULL);
INSERT INTO audit_blanked (seq) VALUES (0);

-- 1 once a task's workspace has been removed, and 2 once its payloads have too.
ALTER TABLE tasks ADD COLUMN erased INTEGER NOT NULL DEFAULT 0;
CREATE INDEX tasks_by_end ON tasks (erased, ended_ms) WHERE ended_ms IS NOT NULL;
