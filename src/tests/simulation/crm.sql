-- A second database, whose batches cannot commit together with the control schema.
CREATE TABLE visits (workspace_id int NOT NULL, number int NOT NULL, padding char(200) DEFAULT '') WITH (fillfactor = 10);

CREATE FUNCTION simulation.fill(size int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO visits (workspace_id, number) SELECT w, n FROM generate_series(1, size) n, generate_series(1, 2) w ORDER BY n, w;
END $$;
