-- Browsers that are signed in to the console, and one-time links that have not been used yet.
CREATE TABLE sessions (
    hash TEXT PRIMARY KEY,
    is_link INTEGER NOT NULL,
    principal TEXT NOT NULL,
    roles TEXT NOT NULL,            -- JSON: those that an OIDC token brought
    key_id TEXT,
    expires_ms BIGINT NOT NULL
);
CREATE INDEX sessions_by_expiry ON sessions (expires_ms);
