-- The CRM has a database of its own. One trigger protects its history, and another captures changes to contacts.
CREATE TABLE contacts (id bigint PRIMARY KEY, workspace_id bigint NOT NULL, email text NOT NULL);
CREATE TABLE record_history (id bigint PRIMARY KEY, workspace_id bigint NOT NULL, was jsonb NOT NULL);
CREATE TABLE change_events (at timestamptz NOT NULL DEFAULT now(), change jsonb NOT NULL);
CREATE INDEX ON contacts (workspace_id);
CREATE INDEX ON record_history (workspace_id);

CREATE FUNCTION protect_history() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'history cannot be changed';
END $$;
CREATE TRIGGER protect BEFORE UPDATE OR DELETE ON record_history FOR EACH ROW EXECUTE FUNCTION protect_history();

CREATE FUNCTION capture_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('app.capture_changes', true) IS DISTINCT FROM 'off' THEN
        INSERT INTO change_events (change) VALUES (to_jsonb(OLD));
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER capture AFTER UPDATE OR DELETE ON contacts FOR EACH ROW EXECUTE FUNCTION capture_change();

CREATE PROCEDURE add_workspace(w bigint) LANGUAGE sql AS $$
    INSERT INTO contacts SELECT w * 10000 + n, w, 'contact' || n || '@example.com' FROM generate_series(1, 2000) n;
    INSERT INTO record_history SELECT id, w, to_jsonb(contacts) FROM contacts WHERE workspace_id = w;
$$;
