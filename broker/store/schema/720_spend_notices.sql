-- The start of the last week or day for which each target has had a digest, or an alert about a team.
CREATE TABLE spend_notices (
    target TEXT NOT NULL,
    topic TEXT NOT NULL,
    team TEXT NOT NULL,
    period_ms BIGINT NOT NULL,
    PRIMARY KEY (target, topic, team)
);
