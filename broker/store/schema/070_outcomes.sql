-- Attempts, summed by the UTC day on which they ended, and again by the month.
CREATE TABLE outcomes (
    grain TEXT NOT NULL,            -- day or month
    start_ms BIGINT NOT NULL,
    team TEXT NOT NULL,
    principal TEXT NOT NULL,
    kind TEXT NOT NULL,
    executor TEXT NOT NULL,
    model TEXT NOT NULL,
    attempts BIGINT NOT NULL,
    verified BIGINT NOT NULL,
    unverified BIGINT NOT NULL,
    rejected BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    failed_cost BIGINT NOT NULL,
    duration_ms BIGINT NOT NULL,
    feedback_accepted BIGINT NOT NULL,
    feedback_refused BIGINT NOT NULL,
    PRIMARY KEY (grain, start_ms, team, principal, kind, executor, model)
);

-- What routing has learned from playbooks' own checks. Older attempts fade.
CREATE TABLE track_records (
    kind TEXT NOT NULL,
    executor TEXT NOT NULL,
    attempts DOUBLE PRECISION NOT NULL,
    successes DOUBLE PRECISION NOT NULL,
    cost DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (kind, executor)
);

CREATE TABLE schedule_ticks (name TEXT PRIMARY KEY, last_ms BIGINT NOT NULL, task_id TEXT, error TEXT);
