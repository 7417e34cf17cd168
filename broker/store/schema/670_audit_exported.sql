-- The audit rows up to this one have been taken by the OTLP collector.
CREATE TABLE audit_exported (seq BIGINT NOT NULL);
INSERT INTO audit_exported (seq) VALUES (0);
