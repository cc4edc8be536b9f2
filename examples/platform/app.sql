-- The platform's main database. The customer Acme has workspaces 1 and 2, and the customer Tenth has workspace 10.
CREATE TABLE customers (id bigint PRIMARY KEY, name text NOT NULL);
CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE workspaces (
    id bigint PRIMARY KEY, customer_id bigint NOT NULL REFERENCES customers, name text NOT NULL,
    status text NOT NULL DEFAULT 'active', created_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE subscriptions (
    workspace_id bigint NOT NULL REFERENCES workspaces, product_id int NOT NULL REFERENCES products,
    processor_id text NOT NULL, billed boolean NOT NULL DEFAULT true, PRIMARY KEY (workspace_id, product_id));
CREATE TABLE portals (workspace_id bigint PRIMARY KEY REFERENCES workspaces, pool_id text NOT NULL);
CREATE TABLE senders (workspace_id bigint PRIMARY KEY REFERENCES workspaces, identity text NOT NULL);

CREATE SCHEMA security;
CREATE TABLE security.users (id bigint PRIMARY KEY, email text NOT NULL);
CREATE TABLE security.sessions (user_id bigint PRIMARY KEY REFERENCES security.users, token text NOT NULL);
CREATE TABLE security.roles (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, name text);
CREATE TABLE security.assignments (
    role_id bigint REFERENCES security.roles, user_id bigint REFERENCES security.users, PRIMARY KEY (role_id, user_id));

-- Committees, meetings and decisions refer to each other in a cycle of foreign keys.
CREATE TABLE committees (
    id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces,
    parent_id bigint REFERENCES committees, founding_decision_id bigint);
CREATE TABLE meetings (id bigint PRIMARY KEY, committee_id bigint NOT NULL REFERENCES committees);
CREATE TABLE decisions (id bigint PRIMARY KEY, meeting_id bigint NOT NULL REFERENCES meetings, text text NOT NULL);
ALTER TABLE committees ADD FOREIGN KEY (founding_decision_id) REFERENCES decisions;

-- The body of an AI request is stored in S3 once, so rows of several workspaces can name the same object.
CREATE TABLE ai_requests (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, body_key text NOT NULL);
CREATE TABLE uploads (id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, storage_key text NOT NULL);

-- Tax law requires issued invoices to be kept, but not their recipients' details.
CREATE TABLE invoices (
    id bigint PRIMARY KEY, workspace_id bigint NOT NULL REFERENCES workspaces, status text NOT NULL,
    payer text NOT NULL, email text, approved_by bigint REFERENCES security.users, file_key text);
CREATE TABLE invoice_lines (invoice_id bigint NOT NULL REFERENCES invoices, cents bigint NOT NULL, note text);

CREATE INDEX ON invoices (workspace_id);
CREATE INDEX ON invoices (approved_by);
CREATE INDEX ON invoices (file_key);
CREATE INDEX ON invoice_lines (invoice_id);
CREATE INDEX ON workspaces (customer_id);
CREATE INDEX ON security.roles (workspace_id);
CREATE INDEX ON security.assignments (user_id);
CREATE INDEX ON committees (workspace_id);
CREATE INDEX ON committees (parent_id);
CREATE INDEX ON committees (founding_decision_id);
CREATE INDEX ON meetings (committee_id);
CREATE INDEX ON decisions (meeting_id);
CREATE INDEX ON ai_requests (workspace_id);
CREATE INDEX ON ai_requests (body_key);
CREATE INDEX ON uploads (workspace_id);
CREATE INDEX ON uploads (storage_key);

INSERT INTO customers VALUES (1, 'Acme'), (2, 'Tenth');
INSERT INTO products VALUES (1, 'CRM'), (2, 'Committees');
INSERT INTO security.users VALUES (0, 'consultant@example.com');

CREATE PROCEDURE add_workspace(w bigint, customer bigint, name text, pool_id text, identity text) LANGUAGE sql AS $$
    INSERT INTO workspaces (id, customer_id, name) VALUES (w, customer, name);
    INSERT INTO subscriptions SELECT w, id, 'sub_' || w || '_' || id FROM products;
    INSERT INTO portals VALUES (w, pool_id);
    INSERT INTO senders VALUES (w, identity);
    INSERT INTO security.users SELECT w * 100 + n, 'user' || n || '@' || identity FROM generate_series(1, 5) n;
    INSERT INTO security.sessions SELECT w * 100 + n, md5(w || '/' || n) FROM generate_series(1, 5) n;
    INSERT INTO security.roles VALUES (w, w, 'member');
    INSERT INTO security.assignments SELECT w, w * 100 + n FROM generate_series(1, 5) n UNION ALL SELECT w, 0;
    INSERT INTO committees SELECT w * 100 + n, w, w * 100 + nullif(n / 2, 0) FROM generate_series(1, 20) n;
    INSERT INTO meetings SELECT w * 10000 + n, w * 100 + 1 + n % 20 FROM generate_series(1, 1000) n;
    INSERT INTO decisions SELECT w * 100000 + n, w * 10000 + 1 + n % 1000, name || ' decides ' || n FROM generate_series(1, 5000) n;
    UPDATE committees SET founding_decision_id = w * 100000 + id % 100 WHERE workspace_id = w AND parent_id IS NOT NULL;
    INSERT INTO ai_requests SELECT w * 100 + n, w, 'body-' || w || '-' || 1 + n % 5 FROM generate_series(1, 20) n;
    INSERT INTO ai_requests VALUES (w * 100, w, 'body-common');
    INSERT INTO uploads SELECT w * 100 + n, w, 'blobs/' || w || '-' || n FROM generate_series(1, 5) n;
    INSERT INTO invoices
        SELECT w * 100 + n, w, CASE WHEN n < 5 THEN 'issued' ELSE 'draft' END, name, 'billing@' || identity, w * 100 + n,
               'workspaces/' || w || '/invoice-' || n FROM generate_series(1, 5) n;
    INSERT INTO invoice_lines SELECT w * 100 + 1 + n % 5, 900, 'Seats of ' || name FROM generate_series(1, 10) n;
$$;
