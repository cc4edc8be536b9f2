-- Reads everything that the invariants need from the control database, in one snapshot.
SELECT json_build_object(
    'rows', json_build_object(
        'app/workspaces', (SELECT count(*) FROM workspaces WHERE id = 1),
        'app/contacts', (SELECT count(*) FROM contacts WHERE workspace_id = 1),
        'app/notes', (SELECT count(*) FROM notes WHERE contact_id < 2000),
        'app/mentions', (SELECT count(*) FROM mentions WHERE workspace_id = 1)),
    'neighbour', concat(
        (SELECT w FROM workspaces w WHERE id = 2),
        ARRAY(SELECT id FROM contacts WHERE workspace_id = 2 ORDER BY 1),
        ARRAY(SELECT contact_id FROM notes WHERE contact_id > 2000 ORDER BY 1),
        ARRAY(SELECT contact_id FROM mentions WHERE workspace_id = 2 AND contact_id > 2000)),
    'has_blocker', EXISTS (SELECT FROM mentions WHERE workspace_id = 2 AND contact_id < 2000),
    'status', (SELECT status FROM workspaces WHERE id = 1),
    'is_deleting', EXISTS (SELECT FROM tenant_purge.tenants WHERE tenant = '1' AND standing = 'deleting'),
    'leftovers', (SELECT count(*) FROM tenant_purge.saved_keys) + (SELECT count(*) FROM tenant_purge.tallies),
    -- Each row below is an array of its struct's fields in `snapshot.rs`, in order. That is quicker to parse than an
    -- object.
    'requests', ARRAY(
        SELECT json_build_array(
            id, state, job_id, totals, due_at <= now(), extract(epoch FROM greatest(due_at, recheck_at) - now()),
            waiting, blockers <> '[]', state = 'scheduled' AND unconfirmed IS NOT NULL,
            EXISTS (SELECT FROM tenant_purge.events e WHERE e.request_id = r.id AND e.kind = 'confirmed'),
            coalesce(follows <> id, false), extract(epoch FROM recount_at - now()), extract(epoch FROM keys_until - now()))
        FROM tenant_purge.requests r ORDER BY number),
    'jobs', ARRAY(
        SELECT json_build_array(id, request_id, state, position -> 'round', failure -> 'summary') FROM tenant_purge.jobs ORDER BY id),
    'lanes', ARRAY(
        SELECT json_build_array(job_id, lane, seq, state, extract(epoch FROM overdue_at - now())) FROM tenant_purge.lanes ORDER BY lane),
    'outbox', ARRAY(SELECT json_build_array(seq, extract(epoch FROM due_at - now())) FROM tenant_purge.outbox),
    'deliveries', ARRAY(
        SELECT json_build_array(id, debt -> 'entry', extract(epoch FROM due_at - now())) FROM tenant_purge.owed ORDER BY id),
    'entries', ARRAY(SELECT body - 'receipt' FROM tenant_purge.entries ORDER BY at)
)::text
