-- A small help desk with three workspaces. Plans and users are shared between them.
CREATE TABLE plans (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE workspaces (
    id bigint PRIMARY KEY, name text NOT NULL, plan_id int NOT NULL REFERENCES plans,
    status text NOT NULL DEFAULT 'active', created_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE users (id bigint PRIMARY KEY, email text NOT NULL, last_workspace_id bigint REFERENCES workspaces);
CREATE TABLE tickets (
    id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, subject text NOT NULL,
    duplicate_of bigint REFERENCES tickets);
CREATE TABLE replies (ticket_id bigint NOT NULL REFERENCES tickets, author_id bigint REFERENCES users, body text);
CREATE INDEX ON users (last_workspace_id);
CREATE INDEX ON tickets (workspace_id);
CREATE INDEX ON tickets (duplicate_of);
CREATE INDEX ON replies (ticket_id);

INSERT INTO plans VALUES (1, 'business');
INSERT INTO workspaces (id, name, plan_id) VALUES (1, 'Leaving Ltd', 1), (2, 'Staying Inc', 1), (10, 'Tenth GmbH', 1);
INSERT INTO users SELECT n, 'user' || n || '@example.com', 1 + n % 2 FROM generate_series(1, 20) n;
INSERT INTO tickets
    SELECT n, (ARRAY[1, 2, 10])[1 + n % 3], 'Ticket ' || n, CASE WHEN n % 10 = 0 THEN n - 3 END
    FROM generate_series(1, 30000) n;
INSERT INTO replies SELECT id, 1 + (id + n) % 20, 'Reply ' || n FROM tickets, generate_series(1, 4) n;
ANALYZE;
