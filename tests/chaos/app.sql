-- The tables cover the different ways in which rows are deleted. A row's id is its workspace's id times a million, plus
-- the row's number, so that the checks can tell its tenant without using the rules.
CREATE TABLE workspaces (id bigint PRIMARY KEY, name text, created_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE contacts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, name text);
-- Has a delete trigger, and so uses lock-then-delete.
CREATE TABLE notes (id bigint PRIMARY KEY, contact_id bigint NOT NULL REFERENCES contacts ON DELETE CASCADE, body text);
-- Has no foreign key, and so needs saved keys.
CREATE TABLE visits (id bigint PRIMARY KEY, contact_id bigint NOT NULL);
CREATE TABLE users (id bigint PRIMARY KEY);
CREATE TABLE memberships (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces,
                          user_id bigint NOT NULL REFERENCES users);
CREATE TABLE uploads (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, storage_key text);
CREATE INDEX ON contacts (workspace_id);
CREATE INDEX ON notes (contact_id);
CREATE INDEX ON visits (contact_id);
CREATE INDEX ON memberships (user_id);
CREATE INDEX ON uploads (storage_key);

CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN OLD; END $$;
CREATE TRIGGER pass BEFORE DELETE ON notes FOR EACH ROW EXECUTE FUNCTION pass();

-- Every workspace also has user 0 and the object `named/shared`, which must outlive each purge.
INSERT INTO users VALUES (0);

CREATE PROCEDURE populate(w bigint, size integer) LANGUAGE plpgsql AS $$
DECLARE
    base bigint := w * 1000000;
BEGIN
    INSERT INTO workspaces VALUES (w, 'Workspace ' || w) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN RETURN; END IF;
    INSERT INTO contacts SELECT base + n, w, md5(n::text) FROM generate_series(1, size) n;
    INSERT INTO notes SELECT base + n, base + n % size + 1, md5(n::text) FROM generate_series(1, 2 * size) n;
    INSERT INTO visits SELECT base + n, base + n FROM generate_series(1, size) n;
    INSERT INTO users SELECT base + n FROM generate_series(1, 20) n;
    INSERT INTO memberships SELECT base + n, w, sign(n)::bigint * (base + n) FROM generate_series(0, 20) n;
    INSERT INTO uploads SELECT base + n, w, 'named/' || w || '-' || n FROM generate_series(1, 3) n;
    INSERT INTO uploads VALUES (base, w, 'named/shared');
END $$;
