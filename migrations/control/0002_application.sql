-- Retained records, and the functions by which the application decides in its own transactions.

ALTER TABLE tenant_purge.requests
    -- Set where an earlier purge of this tenant has retained records. Every period counts from here.
    ADD retained_since timestamptz,
    -- What a completed request has retained, and when the watcher must purge more of it. The latter
    -- is cleared once a later request has completed.
    ADD retention jsonb,
    ADD expires_at timestamptz;
CREATE INDEX ON tenant_purge.requests (expires_at) WHERE expires_at IS NOT NULL;

-- What the functions below need of the configuration. Written by `migrate`, and by each watcher that starts.
ALTER TABLE tenant_purge.settings ADD application jsonb;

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

CREATE FUNCTION tenant_purge.run_with(statement text, key anyelement) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE statement USING key;
END $$;

-- Runs `on_scheduled` or `on_cancelled` as a worker would, and leaves the caller's settings as they were.
CREATE FUNCTION tenant_purge.run_hook(hook text, tenant text, fingerprint jsonb) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
DECLARE
    app jsonb := (SELECT application FROM tenant_purge.settings);
    call text := format('SELECT tenant_purge.run_with($1, $2::%s)', app ->> 'bound_type');
    statement text := app ->> hook;
    earlier jsonb;
BEGIN
    IF statement IS NULL THEN
        RETURN;
    END IF;
    earlier := (SELECT jsonb_object_agg(name, current_setting(name, true)) FROM jsonb_object_keys(app -> 'settings') name);
    PERFORM set_config(key, replace(value, '{tenant}', tenant), true) FROM jsonb_each_text(app -> 'settings');
    PERFORM set_config('search_path', (app ->> 'search_path') || ', pg_temp', true);
    EXECUTE call USING statement, tenant;
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    PERFORM set_config(key, value, true) FROM jsonb_each_text(earlier);
    IF NOT tenant_purge.recognises(tenant, fingerprint) THEN
        RAISE EXCEPTION '% changes the fingerprint, which must be of columns that never change', hook;
    END IF;
END $$;

-- Checks a decision, and locks its tenant as every decision does. The fingerprint is NULL if there is no row.
CREATE FUNCTION tenant_purge.begin_decision(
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
    EXECUTE format('SELECT encode(sha256(convert_to(jsonb_build_array(%s)::text, ''UTF8'')), ''hex'') FROM %s WHERE %I = $1::%s',
                   columns, s.tenant_table, s.key_column, s.key_type) INTO hash USING spelt;
    fingerprint := CASE WHEN hash IS NOT NULL THEN jsonb_build_object('columns', s.application -> 'fingerprint', 'hash', hash) END;
END $$;

-- Schedules a purge with the whole grace period, and returns when it is due. If one is open, that one stands.
CREATE FUNCTION tenant_purge.request(key text, reason text, by_user text, with_parent boolean DEFAULT false)
RETURNS timestamptz LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    app jsonb := (SELECT application FROM tenant_purge.settings);
    d record := tenant_purge.begin_decision(key, reason, by_user);
    r tenant_purge.requests;
BEGIN
    IF d.fingerprint IS NULL OR tenant_purge.standing(d.spelt) = 'deleted' THEN
        RAISE EXCEPTION 'there is no tenant %, or it is deleted already', quote_literal(key) USING ERRCODE = 'TP002';
    END IF;
    IF with_parent AND app -> 'has_parent' = 'false' THEN
        RAISE EXCEPTION 'to remove the parent too, the configuration needs `parent` under [tenants]' USING ERRCODE = '22023';
    END IF;
    SELECT * INTO r FROM tenant_purge.requests WHERE tenant = d.spelt AND state IN ('scheduled', 'executing', 'failed');
    IF FOUND THEN
        IF NOT tenant_purge.recognises(d.spelt, r.fingerprint) OR (with_parent AND NOT r.with_parent) THEN
            RAISE EXCEPTION 'an open request for this key is for an earlier tenant, or leaves the parent' USING ERRCODE = 'TP003';
        END IF;
        RETURN r.due_at;
    END IF;
    -- A uuid of version 7, since the ledger orders requests by their ids.
    INSERT INTO tenant_purge.requests (id, tenant, fingerprint, reason, requested_by, requested_at, due_at, with_parent)
    SELECT (lpad(to_hex((extract(epoch FROM at) * 1000)::bigint), 12, '0') || '7' || right(replace(gen_random_uuid()::text, '-', ''), 19))::uuid,
           d.spelt, d.fingerprint, d.reason, d.actor, at, at + make_interval(secs => (app ->> 'grace_seconds')::float8), with_parent IS TRUE
    FROM clock_timestamp() at RETURNING * INTO r;
    UPDATE tenant_purge.tenants SET standing = 'scheduled' WHERE tenant = d.spelt;
    PERFORM tenant_purge.run_hook('on_scheduled', d.spelt, d.fingerprint);
    INSERT INTO tenant_purge.events (tenant, request_id, kind, message, actor) VALUES (d.spelt, r.id, 'requested', d.reason, d.actor);
    INSERT INTO tenant_purge.owed (id, tenant, request_id, debt) VALUES (gen_random_uuid(), d.spelt, r.id, '{"kind": "announcement"}');
    RETURN r.due_at;
END $$;

-- Takes a scheduled purge back. Returns false if none is open, and fails once it has started.
CREATE FUNCTION tenant_purge.cancel(key text, reason text, by_user text)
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

REVOKE ALL ON FUNCTION tenant_purge.run_with, tenant_purge.run_hook, tenant_purge.begin_decision,
    tenant_purge.request, tenant_purge.cancel FROM PUBLIC;
