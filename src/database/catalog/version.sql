-- Changes whenever a table, column, index, constraint, partition or schema is added, altered or dropped, since each
-- such change writes a catalog row with a new xmin. Lower oids are PostgreSQL's own. A partition has its parent's columns.
WITH relations AS MATERIALIZED (
    SELECT oid, xmin, relnamespace, relkind IN ('r', 'p', 'f', 'm') AND NOT relispartition AS has_own_columns
    FROM pg_catalog.pg_class
    WHERE oid >= 16384 AND relpersistence <> 't'
      AND relnamespace NOT IN (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname IN ('tenant_purge', 'pg_toast'))
)
SELECT concat(count(*), '/', sum(xmin::text::int8)) AS tables, current_setting('deadlock_timeout') AS deadlock_timeout FROM (
    SELECT xmin FROM relations
    UNION ALL SELECT xmin FROM pg_catalog.pg_attribute
              WHERE attrelid = ANY (ARRAY(SELECT oid FROM relations WHERE has_own_columns)) AND attnum > 0
    UNION ALL SELECT xmin FROM pg_catalog.pg_constraint WHERE oid >= 16384 AND contype IN ('c', 'f')
                AND connamespace IN (SELECT relnamespace FROM relations)
    UNION ALL SELECT xmin FROM pg_catalog.pg_inherits
    UNION ALL SELECT xmin FROM pg_catalog.pg_namespace WHERE nspname !~ '^pg_'
) changes
