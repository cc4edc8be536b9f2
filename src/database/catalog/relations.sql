SELECT c.oid::int8 AS oid, name,
       c.relname::text AS bare_name,
       format('%I.%I', n.nspname, c.relname) AS sql,
       c.relkind::text AS kind,
       c.relispartition AS is_partition,
       ARRAY(SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno) AS parents,
       c.relpages::int8 AS pages,
       greatest(c.reltuples, 0)::float8 AS rows,
       (SELECT amname::text FROM pg_am WHERE oid = c.relam AND amname <> 'heap' AND c.relkind = 'r') AS access_method,
       c.relispopulated AS populated,
       row_security_active(c.oid) AS has_row_security,
       has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AS may_select,
       has_table_privilege(c.oid, 'DELETE') AS may_delete,
       has_any_column_privilege(c.oid, 'UPDATE') AS may_update,
       pg_has_role(c.relowner, 'USAGE') AS is_owned_by_our_role,
       EXISTS (SELECT FROM pg_depend
               WHERE classid = 'pg_class'::regclass AND objid = c.oid AND objsubid = 0 AND deptype = 'e') AS from_extension,
       ARRAY(SELECT DISTINCT CASE d.refclassid WHEN 'pg_class'::regclass THEN d.refobjid::int8 ELSE 0 END
             FROM pg_rewrite r JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
             WHERE r.ev_class = c.oid AND r.ev_type = '1' AND d.refobjid <> c.oid
               AND d.refclassid IN ('pg_class'::regclass, 'pg_proc'::regclass)) AS reads
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
     concat(nullif(n.nspname, 'public') || '.', c.relname) AS name
WHERE ($1::text IS NULL OR name = $1) AND c.relkind IN ('r', 'p', 'f', 'm', 'v') AND c.relpersistence <> 't'
  AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'tenant_purge')
