-- A second database, whose batches cannot commit together with the control schema.
CREATE TABLE events (id bigint PRIMARY KEY, workspace_id bigint NOT NULL, body text) PARTITION BY HASH (id);
CREATE TABLE events_0 PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE events_1 PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE INDEX ON events (workspace_id);

CREATE PROCEDURE populate(w bigint, size integer) LANGUAGE sql AS $$
    INSERT INTO events SELECT w * 1000000 + n, w, md5(n::text) FROM generate_series(1, size) n ON CONFLICT DO NOTHING;
$$;
