-- Installed beside the tenant table: the truth about every purge.

-- The row that request, cancel and the boundary all lock. It goes with the tenant's own row.
CREATE TABLE tenant_purge.tenants (
    tenant text PRIMARY KEY,
    standing text NOT NULL DEFAULT 'active' CHECK (standing IN ('active', 'scheduled', 'deleting'))
);

CREATE TABLE tenant_purge.requests (
    id uuid PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    tenant text NOT NULL,
    fingerprint jsonb NOT NULL,
    state text NOT NULL DEFAULT 'scheduled'
        CHECK (state IN ('scheduled', 'cancelled', 'executing', 'completed', 'failed')),
    with_parent boolean NOT NULL,
    reason text NOT NULL,
    requested_by text NOT NULL,
    requested_at timestamptz NOT NULL DEFAULT now(),
    due_at timestamptz NOT NULL,
    -- Why a due request has not crossed the boundary, and when the watcher looks again.
    waiting text,
    recheck_at timestamptz,
    started_at timestamptz,
    finished_at timestamptz,
    job_id uuid,
    totals jsonb NOT NULL DEFAULT '{}',
    failure jsonb,
    CHECK (state NOT IN ('executing', 'completed', 'failed') OR job_id IS NOT NULL),
    CHECK ((state = 'failed') = (failure IS NOT NULL))
);
CREATE UNIQUE INDEX one_open_request ON tenant_purge.requests (tenant)
    WHERE state IN ('scheduled', 'executing', 'failed');
CREATE INDEX ON tenant_purge.requests (tenant, number);
CREATE INDEX ON tenant_purge.requests (due_at) WHERE state = 'scheduled';
CREATE INDEX ON tenant_purge.requests (started_at);

-- Stored by content, because most jobs share one.
CREATE TABLE tenant_purge.plans (
    digest text PRIMARY KEY,
    body jsonb NOT NULL
);

CREATE TABLE tenant_purge.jobs (
    id uuid PRIMARY KEY,
    request_id uuid NOT NULL REFERENCES tenant_purge.requests,
    number integer NOT NULL,
    plan text NOT NULL REFERENCES tenant_purge.plans,
    state text NOT NULL DEFAULT 'running'
        CHECK (state IN ('running', 'completed', 'blocked', 'exhausted', 'void')),
    position jsonb NOT NULL,
    failure jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    ended_at timestamptz,
    UNIQUE (request_id, number),
    CHECK ((state IN ('blocked', 'exhausted')) = (failure IS NOT NULL))
);

CREATE SEQUENCE tenant_purge.message_numbers;

-- A lane is one chain of messages. Only the message with its current `seq` can take it, and only once.
CREATE TABLE tenant_purge.lanes (
    job_id uuid NOT NULL REFERENCES tenant_purge.jobs,
    lane integer NOT NULL,
    step text NOT NULL,
    seq bigint NOT NULL,
    -- Lane 0 is `parked` while the lanes that it split into run.
    state text NOT NULL CHECK (state IN ('queued', 'taken', 'parked')),
    -- The cursor, and the counts of attempts and idle batches.
    progress jsonb NOT NULL,
    attempts integer NOT NULL,
    due_at timestamptz NOT NULL,
    overdue_at timestamptz NOT NULL,
    PRIMARY KEY (job_id, lane)
);

CREATE TABLE tenant_purge.outbox (
    seq bigint PRIMARY KEY,
    job_id uuid NOT NULL,
    queue text NOT NULL,
    body text NOT NULL,
    due_at timestamptz NOT NULL
);

CREATE TABLE tenant_purge.events (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant text,
    request_id uuid,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    kind text NOT NULL,
    message text NOT NULL,
    actor text
);
CREATE INDEX ON tenant_purge.events (tenant, id);

CREATE TABLE tenant_purge.dead_letters (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- The failed job, or the hash of any other message, so that a repeat is stored once.
    origin text NOT NULL UNIQUE,
    job_id uuid REFERENCES tenant_purge.jobs,
    kind text NOT NULL CHECK (kind IN ('blocked', 'exhausted', 'unreadable', 'stray')),
    failure jsonb NOT NULL,
    at timestamptz NOT NULL DEFAULT now()
);

-- Effects outside the database that are retried until they have happened.
CREATE TABLE tenant_purge.owed (
    id uuid PRIMARY KEY,
    tenant text NOT NULL,
    request_id uuid,
    debt jsonb NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    last_fault text,
    due_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON tenant_purge.owed (request_id);
