-- Each person's tokens at a connector.
CREATE TABLE connector_grants (
    principal TEXT NOT NULL,
    connector TEXT NOT NULL,
    url TEXT NOT NULL,              -- the tokens go to no other
    tokens TEXT NOT NULL,           -- encrypted
    created_ms BIGINT NOT NULL,
    PRIMARY KEY (principal, connector)
);

-- What authorization servers gave the broker when it registered itself.
CREATE TABLE connector_clients (
    id TEXT PRIMARY KEY,            -- the issuer, the redirect address and the scopes
    credentials TEXT NOT NULL       -- encrypted
);
