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
    -- Whether its start counts toward `purges_per_hour`.
    braked boolean NOT NULL DEFAULT true,
    finished_at timestamptz,
    recount_at timestamptz,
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
CREATE INDEX ON tenant_purge.requests (recount_at) WHERE recount_at IS NOT NULL;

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
    at timestamptz NOT NULL DEFAULT now(),
    discarded boolean NOT NULL DEFAULT false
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
CREATE INDEX ON tenant_purge.owed (tenant);

CREATE TABLE tenant_purge.settings (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- Who paused all removal, and why.
    pause jsonb,
    -- For the function below: the tenant table, quoted, and its key. Written by `migrate`.
    tenant_table text,
    key_column text,
    key_type text
);
INSERT INTO tenant_purge.settings DEFAULT VALUES;

-- The ledger as this database knows it: entries decided here, and those that a restore took away
-- and that were read back. A tenant is held if its latest `held` or `released` entry says so.
CREATE TABLE tenant_purge.entries (
    path text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    tenant text NOT NULL,
    kind text NOT NULL,
    request_id uuid,
    at timestamptz NOT NULL,
    body jsonb NOT NULL
);
CREATE INDEX ON tenant_purge.entries (tenant);

-- Deleted tenants whose rows are back, and that wait for an operator.
CREATE TABLE tenant_purge.restored (
    tenant text PRIMARY KEY,
    noticed_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE tenant_purge.tokens (
    hash text PRIMARY KEY,
    name text NOT NULL,
    scopes text[] NOT NULL,
    created_by text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);
CREATE UNIQUE INDEX ON tenant_purge.tokens (name) WHERE revoked_at IS NULL;

CREATE TABLE tenant_purge.sessions (
    hash text PRIMARY KEY,
    token text NOT NULL REFERENCES tenant_purge.tokens,
    expires_at timestamptz NOT NULL
);

-- Whether the row with this key has this fingerprint. NULL if there is no row. A fingerprint whose
-- columns are gone tells nobody apart.
CREATE FUNCTION tenant_purge.recognises(tenant text, fingerprint jsonb) RETURNS boolean LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' SET IntervalStyle = 'postgres'
SET extra_float_digits = 3 SET bytea_output = 'hex' AS $$
DECLARE
    s tenant_purge.settings := (SELECT settings FROM tenant_purge.settings);
    columns text := (SELECT string_agg(quote_ident(name), ', ' ORDER BY position)
                     FROM jsonb_array_elements_text(fingerprint -> 'columns') WITH ORDINALITY c(name, position));
    hash text;
BEGIN
    EXECUTE format('SELECT encode(sha256(convert_to(jsonb_build_array(%s)::text, ''UTF8'')), ''hex'') FROM %s WHERE %I = $1::%s',
                   columns, s.tenant_table, s.key_column, s.key_type) INTO hash USING tenant;
    RETURN hash = fingerprint ->> 'hash';
EXCEPTION WHEN undefined_column THEN
    RETURN true;
END $$;

-- The standing gate, for the application's own queries. It must work with no worker running, so it
-- repeats the rules of `domain::gate`. NULL for a key that names no tenant.
CREATE FUNCTION tenant_purge.standing(key text) RETURNS text LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    s tenant_purge.settings := (SELECT settings FROM tenant_purge.settings);
    spelt text;
    has_row boolean;
    latest tenant_purge.requests;
BEGIN
    EXECUTE format('SELECT coalesce(k, $1::%3$s::text), k IS NOT NULL FROM (SELECT (SELECT %2$I::text FROM %1$s WHERE %2$I = $1::%3$s)) found(k)',
                   s.tenant_table, s.key_column, s.key_type) INTO spelt, has_row USING key;
    SELECT * INTO latest FROM tenant_purge.requests WHERE tenant = spelt ORDER BY number DESC LIMIT 1;
    IF latest.state IN ('scheduled', 'executing', 'failed') AND NOT tenant_purge.recognises(spelt, latest.fingerprint) THEN
        latest := NULL;
    END IF;
    RETURN CASE
        WHEN latest.state IN ('executing', 'failed') THEN 'deleting'
        WHEN EXISTS (
            SELECT FROM tenant_purge.entries e
            WHERE e.tenant = spelt AND e.kind IN ('intent', 'completed')
              AND NOT EXISTS (SELECT FROM tenant_purge.entries WHERE (tenant, kind, request_id) = (spelt, 'revoked', e.request_id))
              AND (NOT has_row OR (tenant_purge.recognises(spelt, e.body -> 'fingerprint') AND NOT (
                  e.body #> '{fingerprint, columns}' = '[]'
                  AND EXISTS (SELECT FROM tenant_purge.requests WHERE id = e.request_id AND state = 'completed'))))
        ) THEN 'deleted'
        WHEN latest.state = 'scheduled' AND NOT EXISTS (
            SELECT FROM tenant_purge.entries WHERE tenant = spelt AND kind IN ('cancelled', 'revoked') AND request_id = latest.id
        ) THEN 'scheduled'
        WHEN has_row THEN 'active'
        WHEN latest.id IS NOT NULL THEN 'deleted'
    END;
END $$;

REVOKE ALL ON FUNCTION tenant_purge.recognises, tenant_purge.standing FROM PUBLIC;
