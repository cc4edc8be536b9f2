-- The triggers and rules that a DELETE or an UPDATE fires. PostgreSQL's internal triggers are listed only where
-- someone has made them fire under the replica role.
SELECT tgrelid::int8 AS relation, tgname::text AS name, tgtype & 8 > 0 AS on_delete,
       tgtype & (1 | 2 | 16) = (1 | 2 | 16) AND tgname <> 'tenant_purge_fence' AS before_update,
       tgtype & 1 = 0 AS per_statement, tgenabled <> 'O' AS for_replicas
FROM pg_trigger
WHERE tgtype & (8 | 16) > 0 AND tgenabled <> 'D' AND (NOT tgisinternal OR tgenabled <> 'O')
UNION ALL
SELECT ev_class::int8, rulename::text, ev_type = '4', ev_type = '2', true, ev_enabled <> 'O'
FROM pg_rewrite WHERE ev_type IN ('2', '4') AND ev_enabled <> 'D'
ORDER BY name
