-- A project tracker with uuid keys, wide rows and ON DELETE CASCADE, with 20 organizations of one size.
--   psql -v ON_ERROR_STOP=1 -v tasks=100000 -v run=50 -f projects.sql
-- Each organization has :tasks tasks, and each task accounts for six rows. On disk, the organizations alternate in runs
-- of :run tasks; with run=1, an organization's rows hardly ever share a page. The first organization's key is
-- md5('organization 1')::uuid.

CREATE TABLE organizations (id uuid NOT NULL, name text NOT NULL, created_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE projects (id uuid NOT NULL, organization_id uuid NOT NULL, name text NOT NULL);
CREATE TABLE tasks (
    id uuid NOT NULL, organization_id uuid NOT NULL, project_id uuid NOT NULL,
    title text NOT NULL, description text NOT NULL, fields jsonb NOT NULL);
CREATE TABLE checklist_items (id uuid NOT NULL, task_id uuid NOT NULL, label text NOT NULL);
CREATE TABLE comments (id uuid NOT NULL, task_id uuid NOT NULL, body text NOT NULL);
CREATE TABLE mentions (id uuid NOT NULL, comment_id uuid NOT NULL, handle text NOT NULL);
CREATE TABLE activities (id uuid NOT NULL, organization_id uuid NOT NULL, task_id uuid NOT NULL, change jsonb NOT NULL);

CREATE TEMP VIEW seed AS
    SELECT n, md5('task ' || n)::uuid AS task, md5('organization ' || 1 + n / :run % 20)::uuid AS organization
    FROM generate_series(0, :tasks * 20 - 1) n;

INSERT INTO organizations (id, name) SELECT md5('organization ' || n)::uuid, 'Organization ' || n FROM generate_series(1, 20) n;
INSERT INTO projects
    SELECT md5('project ' || n)::uuid, md5('organization ' || 1 + n % 20)::uuid, 'Project ' || n FROM generate_series(0, 999) n;
INSERT INTO tasks
    SELECT task, organization, md5('project ' || n / :run % 1000)::uuid, 'Task ' || n, repeat(task::text, 16),
           jsonb_build_object('priority', n % 5, 'link', repeat(task::text, 4))
    FROM seed;
INSERT INTO checklist_items SELECT md5('item ' || n)::uuid, task, repeat(task::text, 2) FROM seed;
INSERT INTO comments
    SELECT md5('comment ' || n || '/' || c)::uuid, task, repeat(task::text, 12) FROM seed, generate_series(0, 1) c;
INSERT INTO mentions SELECT md5('mention ' || n)::uuid, md5('comment ' || n || '/0')::uuid, 'user' || n % 100 FROM seed;
INSERT INTO activities
    SELECT md5('activity ' || n)::uuid, organization, task, jsonb_build_object('was', repeat(task::text, 8)) FROM seed;

ALTER TABLE organizations ADD PRIMARY KEY (id);
ALTER TABLE projects ADD PRIMARY KEY (id), ADD FOREIGN KEY (organization_id) REFERENCES organizations ON DELETE CASCADE;
ALTER TABLE tasks ADD PRIMARY KEY (id), ADD FOREIGN KEY (organization_id) REFERENCES organizations ON DELETE CASCADE,
    ADD FOREIGN KEY (project_id) REFERENCES projects ON DELETE CASCADE;
ALTER TABLE checklist_items ADD PRIMARY KEY (id), ADD FOREIGN KEY (task_id) REFERENCES tasks ON DELETE CASCADE;
ALTER TABLE comments ADD PRIMARY KEY (id), ADD FOREIGN KEY (task_id) REFERENCES tasks ON DELETE CASCADE;
ALTER TABLE mentions ADD PRIMARY KEY (id), ADD FOREIGN KEY (comment_id) REFERENCES comments ON DELETE CASCADE;
ALTER TABLE activities ADD PRIMARY KEY (id), ADD FOREIGN KEY (organization_id) REFERENCES organizations ON DELETE CASCADE,
    ADD FOREIGN KEY (task_id) REFERENCES tasks ON DELETE CASCADE;

CREATE INDEX ON projects (organization_id);
CREATE INDEX ON tasks (organization_id);
CREATE INDEX ON tasks (project_id);
CREATE INDEX ON checklist_items (task_id);
CREATE INDEX ON comments (task_id);
CREATE INDEX ON mentions (comment_id);
CREATE INDEX ON activities (organization_id);
CREATE INDEX ON activities (task_id);

VACUUM ANALYZE;
