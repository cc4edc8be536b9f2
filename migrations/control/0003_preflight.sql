-- Binds each request to its tenant table, and adds the preflight, waivers, and pauses that outlive a restore.

-- The one tenant table of this database with its key column, such as `public.workspaces.id`.
CREATE FUNCTION tenant_purge.tenant_column() RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
AS $$ SELECT tenant_table || '.' || key_column FROM tenant_purge.settings $$;

-- The key column itself, whatever it is called. It tells a renamed column from another that has replaced it.
ALTER TABLE tenant_purge.settings ADD key_relation regclass, ADD key_attnum smallint;
UPDATE tenant_purge.settings SET (key_relation, key_attnum) = (
    SELECT attrelid, attnum FROM pg_attribute WHERE attrelid = to_regclass(tenant_table) AND attname = key_column);

ALTER TABLE tenant_purge.requests
    -- The table and key column that the request is about. NULL if nothing shows which that was.
    ADD tenant_column text,
    -- Why the request must not start until an operator has confirmed it.
    ADD unconfirmed text,
    -- What the last preflight found, and how many in a row have failed since the request came due.
    ADD blockers jsonb NOT NULL DEFAULT '[]',
    ADD failed_preflights integer NOT NULL DEFAULT 0,
    ADD waivers jsonb NOT NULL DEFAULT '[]',
    -- What the last verification found to stay, because others use it too.
    ADD spared jsonb NOT NULL DEFAULT '{}',
    -- The earlier purge of the same tenant. It is this request itself, if a restore has made it run twice.
    ADD follows uuid,
    -- A completed request's saved keys are kept for its recounts, until this time at the latest.
    ADD keys_until timestamptz,
    -- The tenant table's oid at completion. Another one means that the table has been restored since.
    ADD tenant_table_oid bigint;
CREATE INDEX ON tenant_purge.requests (keys_until) WHERE keys_until IS NOT NULL;

-- True in a copy, for the plans of its original. They name the stores that the copy must never purge.
ALTER TABLE tenant_purge.plans ADD inherited boolean NOT NULL DEFAULT false;

-- Counts the completed purges that left something to the other tenants that use it. See `purge::finalize`.
CREATE TABLE tenant_purge.sparing_purges (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    completed bigint NOT NULL DEFAULT 0
);
INSERT INTO tenant_purge.sparing_purges DEFAULT VALUES;

-- A request that has started is about the table that its job's plan names.
UPDATE tenant_purge.requests r
SET tenant_column = CASE
        WHEN replace(s.tenant_table, '"', '') IN (named, 'public.' || named) THEN s.tenant_table
        WHEN strpos(named, '.') = 0 THEN format('public.%I', named)
        ELSE format('%I.%I', split_part(named, '.', 1), substr(named, strpos(named, '.') + 1))
    END || '.' || (p.body #>> '{sections, tenants, key}'),
    tenant_table_oid = CASE WHEN r.state = 'completed' THEN to_regclass(s.tenant_table)::oid::int8 END
FROM tenant_purge.settings s, tenant_purge.jobs j JOIN tenant_purge.plans p ON p.digest = j.plan,
     LATERAL (SELECT p.body #>> '{sections, tenants, table}') tenants(named)
WHERE j.id = r.job_id;

-- One that the watcher made for late writes or the end of a retention follows the purge before it.
UPDATE tenant_purge.requests r
SET (follows, tenant_column) = (
    SELECT id, coalesce(r.tenant_column, tenant_column) FROM tenant_purge.requests
    WHERE tenant = r.tenant AND number < r.number AND state = 'completed' ORDER BY number DESC LIMIT 1)
WHERE state IN ('scheduled', 'executing', 'failed') AND requested_by = 'the watcher';

-- Any other is about the published table only if a fingerprint shows it, and no second table has been purged.
DO $$ BEGIN
    IF (SELECT to_regclass(tenant_table) FROM tenant_purge.settings) IS NOT NULL
       AND NOT EXISTS (SELECT FROM tenant_purge.requests WHERE tenant_column <> tenant_purge.tenant_column()) THEN
        UPDATE tenant_purge.requests r SET tenant_column = tenant_purge.tenant_column()
        FROM tenant_purge.settings s
        WHERE state = 'scheduled' AND tenant_column IS NULL AND fingerprint -> 'columns' <> '[]'
          AND fingerprint -> 'columns' <@ to_jsonb(ARRAY(
              SELECT attname FROM pg_attribute WHERE attrelid = s.tenant_table::regclass AND NOT attisdropped))
          AND CASE WHEN state = 'scheduled' AND tenant_column IS NULL THEN tenant_purge.recognises(tenant, fingerprint) END;
    END IF;
-- A key that this table's type cannot hold is another table's, so the database has had two configurations.
EXCEPTION WHEN data_exception THEN NULL;
END $$;
UPDATE tenant_purge.requests SET unconfirmed = 'nothing shows which table this request is about'
WHERE state = 'scheduled' AND tenant_column IS NULL;
-- A table that is gone has been renamed, so its deletions still count for the published one.
UPDATE tenant_purge.requests SET tenant_column = tenant_purge.tenant_column()
WHERE state <> 'scheduled' AND tenant_column <> tenant_purge.tenant_column() AND NOT EXISTS (
    SELECT FROM pg_attribute
    WHERE attrelid = to_regclass(substring(tenant_column FROM '^(.*)\.')) AND attname = substring(tenant_column FROM '[^.]*$'));
ALTER TABLE tenant_purge.requests ALTER tenant_column SET DEFAULT tenant_purge.tenant_column();

-- Waivers were recorded only as events, whose message is the participant's name and the reason.
UPDATE tenant_purge.requests r SET waivers = waived.list
FROM (SELECT request_id, jsonb_agg(jsonb_build_object(
                 'participant', split_part(message, ': ', 1), 'by', actor,
                 'reason', substr(message, strpos(message, ': ') + 2)) ORDER BY id)
      FROM tenant_purge.events WHERE kind = 'waived' GROUP BY request_id) waived(request_id, list)
WHERE r.id = waived.request_id;

-- A pause is now an entry of the ledger, whose tenant is empty.
DO $$
DECLARE
    pause jsonb := (SELECT pause FROM tenant_purge.settings);
    at timestamptz := clock_timestamp();
    entry jsonb;
BEGIN
    IF pause IS NOT NULL THEN
        entry := pause || jsonb_build_object(
            'version', 2, 'kind', 'paused', 'deployment', (SELECT deployment FROM tenant_purge.identity), 'tenant', '',
            'fingerprint', '{"columns": [], "hash": ""}'::jsonb, 'request', NULL, 'at', at);
        INSERT INTO tenant_purge.entries (path, tenant, kind, at, body)
        VALUES (to_char(at AT TIME ZONE 'UTC', '"pauses/"YYYYMMDD"T"HH24MISSUS"Z.paused.json"'), '', 'paused', at, entry);
        INSERT INTO tenant_purge.owed (id, tenant, debt)
        VALUES (gen_random_uuid(), '', jsonb_build_object('kind', 'ledger_entry', 'entry', entry));
    END IF;
END $$;
ALTER TABLE tenant_purge.settings DROP pause;

-- The standing gate, for the application's own queries. It must work with no worker running, so it
-- repeats the rules of `domain::gate`. NULL for a key that names no tenant.
CREATE OR REPLACE FUNCTION tenant_purge.standing(key text) RETURNS text LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    s tenant_purge.settings := (SELECT settings FROM tenant_purge.settings);
    spelt text;
    has_row boolean;
    latest tenant_purge.requests;
BEGIN
    EXECUTE format('SELECT coalesce(k, $1::%3$s::text), k IS NOT NULL FROM (SELECT (SELECT %2$I::text FROM %1$s WHERE %2$I = $1::%3$s)) found(k)',
                   s.tenant_table, s.key_column, s.key_type) INTO spelt, has_row USING key;
    SELECT * INTO latest FROM tenant_purge.requests
    WHERE tenant = spelt AND coalesce(tenant_column = s.tenant_table || '.' || s.key_column, true) ORDER BY number DESC LIMIT 1;
    IF latest.state IN ('scheduled', 'executing', 'failed') AND NOT tenant_purge.recognises(spelt, latest.fingerprint) THEN
        latest := NULL;
    END IF;
    RETURN CASE
        WHEN latest.state IN ('executing', 'failed') THEN 'deleting'
        WHEN EXISTS (
            SELECT FROM tenant_purge.entries e
            WHERE e.tenant = spelt AND e.kind IN ('intent', 'completed')
              AND NOT EXISTS (SELECT FROM tenant_purge.entries WHERE (tenant, kind, request_id) = (spelt, 'revoked', e.request_id))
              AND NOT EXISTS (SELECT FROM tenant_purge.requests WHERE id = e.request_id AND tenant_column <> s.tenant_table || '.' || s.key_column)
              AND (NOT has_row OR (tenant_purge.recognises(spelt, e.body -> 'fingerprint') AND NOT (
                  e.body #> '{fingerprint, columns}' = '[]'
                  AND EXISTS (SELECT FROM tenant_purge.requests WHERE id = e.request_id AND state = 'completed'
                              AND (expires_at IS NULL OR retention -> 'row_stays' = 'false')))))
        ) THEN 'deleted'
        WHEN latest.state = 'scheduled' AND NOT EXISTS (
            SELECT FROM tenant_purge.entries WHERE tenant = spelt AND kind IN ('cancelled', 'revoked') AND request_id = latest.id
        ) THEN 'scheduled'
        WHEN has_row THEN 'active'
        WHEN latest.id IS NOT NULL THEN 'deleted'
    END;
END $$;

-- Checks a decision, and locks its tenant as every decision does. The fingerprint is NULL if there is no row.
CREATE OR REPLACE FUNCTION tenant_purge.begin_decision(
    key text, why text, who text, OUT spelt text, OUT fingerprint jsonb, OUT reason text, OUT actor text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY'
SET IntervalStyle = 'postgres' SET extra_float_digits = 3 SET bytea_output = 'hex' AS $$
DECLARE
    s tenant_purge.settings := (SELECT settings FROM tenant_purge.settings);
    columns text := (SELECT string_agg(quote_ident(name), ', ' ORDER BY position)
                     FROM jsonb_array_elements_text(s.application -> 'fingerprint') WITH ORDINALITY c(name, position));
    hash text;
BEGIN
    reason := btrim(why, E' \t\r\n');
    IF (octet_length(key) <= 500 AND octet_length(reason) BETWEEN 1 AND 2000 AND octet_length(btrim(who)) BETWEEN 1 AND 200) IS NOT TRUE THEN
        RAISE EXCEPTION 'this needs a key of up to 500 bytes, a reason of 1 to 2000, and a user of 1 to 200' USING ERRCODE = '22023';
    END IF;
    actor := format('%s (database role %s)', btrim(who), session_user);
    EXECUTE format('SELECT coalesce((SELECT %2$I::text FROM %1$s WHERE %2$I = $1::%3$s), $1::%3$s::text)',
                   s.tenant_table, s.key_column, s.key_type) INTO spelt USING key;
    INSERT INTO tenant_purge.tenants AS t (tenant) VALUES (spelt) ON CONFLICT (tenant) DO UPDATE SET tenant = t.tenant;
    IF EXISTS (SELECT FROM tenant_purge.requests WHERE tenant = spelt AND state IN ('scheduled', 'executing', 'failed')
               AND tenant_column <> tenant_purge.tenant_column()) THEN
        RAISE EXCEPTION 'an open request for this key is about another table than %', s.tenant_table USING ERRCODE = 'TP003';
    END IF;
    EXECUTE format('SELECT encode(sha256(convert_to(jsonb_build_array(%s)::text, ''UTF8'')), ''hex'') FROM %s WHERE %I = $1::%s',
                   columns, s.tenant_table, s.key_column, s.key_type) INTO hash USING spelt;
    fingerprint := CASE WHEN hash IS NOT NULL THEN jsonb_build_object('columns', s.application -> 'fingerprint', 'hash', hash) END;
END $$;

-- Returns whether a purge was scheduled.
CREATE OR REPLACE FUNCTION tenant_purge.cancel(key text, reason text, by_user text)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    d record := tenant_purge.begin_decision(key, reason, by_user);
    now_stands text := tenant_purge.standing(d.spelt);
    r tenant_purge.requests;
BEGIN
    IF now_stands IS NULL THEN
        RAISE EXCEPTION 'there is no tenant %', quote_literal(key) USING ERRCODE = 'TP002';
    ELSIF now_stands IN ('deleting', 'deleted') THEN
        RAISE EXCEPTION 'too late to cancel: the tenant is %', now_stands USING ERRCODE = 'TP003';
    ELSIF now_stands = 'active' THEN
        -- A restore may have taken the request away. The watcher that puts it back then finds this.
        INSERT INTO tenant_purge.events (tenant, kind, message, actor) VALUES (d.spelt, 'nothing_to_cancel', d.reason, d.actor);
        RETURN false;
    END IF;
    UPDATE tenant_purge.requests SET state = 'cancelled', waiting = NULL, finished_at = clock_timestamp()
    WHERE tenant = d.spelt AND state = 'scheduled' RETURNING * INTO STRICT r;
    UPDATE tenant_purge.tenants SET standing = 'active' WHERE tenant = d.spelt;
    PERFORM tenant_purge.run_hook('on_cancelled', d.spelt, r.fingerprint);
    INSERT INTO tenant_purge.events (tenant, request_id, kind, message, actor) VALUES (d.spelt, r.id, 'cancelled', d.reason, d.actor);
    INSERT INTO tenant_purge.owed (id, tenant, request_id, debt)
    VALUES (gen_random_uuid(), d.spelt, r.id, jsonb_build_object('kind', 'cancellation', 'by', d.actor, 'reason', d.reason));
    RETURN true;
END $$;
