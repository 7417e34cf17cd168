-- Agents that the broker did not start. A row whose new columns are all empty hashes as it did without them.
ALTER TABLE ledger ADD COLUMN session TEXT NOT NULL DEFAULT '';
ALTER TABLE ledger ADD COLUMN client TEXT NOT NULL DEFAULT '';
ALTER TABLE ledger ADD COLUMN repo TEXT NOT NULL DEFAULT '';

ALTER TABLE rollups ADD COLUMN session TEXT NOT NULL DEFAULT '';
ALTER TABLE rollups ADD COLUMN client TEXT NOT NULL DEFAULT '';
ALTER TABLE rollups ADD COLUMN repo TEXT NOT NULL DEFAULT '';

ALTER TABLE audit ADD COLUMN session TEXT NOT NULL DEFAULT '';  -- only on the decisions about a session's tool calls
CREATE INDEX audit_by_session ON audit (session, seq) WHERE session <> '';

CREATE TABLE agent_sessions (
    id TEXT PRIMARY KEY,            -- a hash of the next three, so that nobody can write into another's session
    principal TEXT NOT NULL,
    team TEXT NOT NULL,
    name TEXT NOT NULL,
    client TEXT NOT NULL,
    repo TEXT NOT NULL,
    started_ms BIGINT NOT NULL,
    last_ms BIGINT NOT NULL,
    cost BIGINT NOT NULL,
    model_calls BIGINT NOT NULL
);
CREATE INDEX agent_sessions_by_start ON agent_sessions (started_ms, id);
CREATE INDEX agent_sessions_by_principal ON agent_sessions (principal, started_ms, id);

-- A session's approval has no task, and so no event to show its call.
ALTER TABLE approvals ADD COLUMN session TEXT NOT NULL DEFAULT '';
ALTER TABLE approvals ADD COLUMN request TEXT;                  -- payload: JSON, as the event would have it

-- Replies that wait for an approval, so that an identical retry is not billed again.
CREATE TABLE kept_replies (
    owner TEXT NOT NULL,            -- as agent_sessions.id
    request_hash TEXT NOT NULL,
    holder TEXT NOT NULL,           -- the latest request that waits for it
    expires_ms BIGINT NOT NULL,
    reply TEXT NOT NULL,            -- payload
    events TEXT NOT NULL,           -- payload: the same as a stream, if it was one
    PRIMARY KEY (owner, request_hash)
);

CREATE TABLE pauses (subject TEXT PRIMARY KEY, paused_by TEXT NOT NULL, reason TEXT NOT NULL, at_ms BIGINT NOT NULL);
