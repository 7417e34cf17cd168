-- Browsers and devices that are signed in, and one-time links that have not been used yet.
CREATE TABLE sign_ins (
    id TEXT PRIMARY KEY,
    client TEXT NOT NULL,           -- console, link, or what a device calls itself
    principal TEXT NOT NULL,
    roles TEXT NOT NULL,            -- JSON: those that the provider's groups gave at the time
    provider_groups TEXT,           -- JSON: the identity provider's own names
    provider_token TEXT,            -- its refresh token, encrypted. Empty if it was asked for one and gave none
    key_id TEXT,
    created_ms BIGINT,
    renewed_ms BIGINT,
    expires_ms BIGINT NOT NULL
);
CREATE INDEX sign_ins_by_expiry ON sign_ins (expires_ms);
CREATE INDEX sign_ins_by_principal ON sign_ins (principal, id);

CREATE TABLE sign_in_tokens (
    hash TEXT PRIMARY KEY,
    sign_in_id TEXT NOT NULL,
    purpose TEXT NOT NULL,          -- cookie, link, access, refresh or hook
    expires_ms BIGINT NOT NULL
);
CREATE INDEX sign_in_tokens_by_expiry ON sign_in_tokens (expires_ms);
CREATE INDEX sign_in_tokens_by_sign_in ON sign_in_tokens (sign_in_id);

INSERT INTO sign_ins (id, client, principal, roles, key_id, expires_ms)
SELECT 'signin_' || substr(hash, 1, 24), CASE is_link WHEN 1 THEN 'link' ELSE 'console' END,
    principal, roles, key_id, expires_ms FROM sessions;
INSERT INTO sign_in_tokens (hash, sign_in_id, purpose, expires_ms)
SELECT hash, 'signin_' || substr(hash, 1, 24), CASE is_link WHEN 1 THEN 'link' ELSE 'cookie' END, expires_ms FROM sessions;
DROP TABLE sessions;

-- Devices that wait for a person to confirm their code.
CREATE TABLE device_codes (
    hash TEXT PRIMARY KEY,
    user_code TEXT NOT NULL UNIQUE,
    client TEXT NOT NULL,
    status TEXT NOT NULL,           -- pending, approved or denied
    sign_in_id TEXT,
    expires_ms BIGINT NOT NULL
);

ALTER TABLE people ADD COLUMN provider_groups TEXT;

-- Who is using a refresh token that works only once.
CREATE TABLE leases (name TEXT PRIMARY KEY, until_ms BIGINT NOT NULL);
