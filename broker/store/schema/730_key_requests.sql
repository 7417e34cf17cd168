-- A hash of who asked for the key and their Idempotency-Key, so that a repeat makes no second one.
ALTER TABLE api_keys ADD COLUMN request_hash TEXT;
CREATE UNIQUE INDEX api_keys_by_request ON api_keys (request_hash) WHERE request_hash IS NOT NULL;
