-- When an attempt of each executor last worked, on any node, to within half a minute.
CREATE TABLE executor_successes (executor TEXT PRIMARY KEY, at_ms BIGINT NOT NULL);
