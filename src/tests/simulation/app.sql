-- The database with the tenant table. Tenant 1 is purged, and tenant 2 is its neighbour.
CREATE TABLE workspaces (id int PRIMARY KEY, status varchar(20) NOT NULL DEFAULT 'active', created_on date NOT NULL);

-- Only three rows fit on a page, so that a small table is enough to be split into several lanes.
CREATE TABLE contacts (id int PRIMARY KEY, workspace_id int NOT NULL REFERENCES workspaces, padding char(200) DEFAULT '')
WITH (fillfactor = 10);

-- Has no foreign key, so the purge must save the keys of its parents.
CREATE TABLE notes (contact_id int NOT NULL, padding char(200) DEFAULT '') WITH (fillfactor = 10);

-- If the neighbour mentions one of the tenant's contacts, the cascade would delete that row. This is the blocker.
CREATE TABLE mentions (workspace_id int NOT NULL, contact_id int NOT NULL REFERENCES contacts ON DELETE CASCADE);

-- The id of a tenant's nth contact is 1000 * the tenant's key + n.
CREATE FUNCTION simulation.fill(size int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO workspaces (id, created_on) VALUES (1, '2020-01-01'), (2, '2020-01-02');
    INSERT INTO contacts (id, workspace_id) SELECT w * 1000 + n, w FROM generate_series(1, size) n, generate_series(1, 2) w ORDER BY n, w;
    INSERT INTO notes (contact_id) SELECT id FROM contacts WHERE id % 2 = 1 ORDER BY id % 1000, id;
    INSERT INTO mentions VALUES (1, 1001), (2, 2001);
END $$;
