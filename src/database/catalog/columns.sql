WITH RECURSIVE domains AS (
    SELECT oid, typbasetype AS base, typnotnull AS not_null, typtypmod AS modifier FROM pg_type WHERE typtype = 'd'
    UNION ALL
    SELECT d.oid, t.typbasetype, d.not_null OR t.typnotnull, greatest(d.modifier, t.typtypmod)
    FROM domains d JOIN pg_type t ON t.oid = d.base AND t.typtype = 'd'
), bases AS MATERIALIZED (
    SELECT d.* FROM domains d JOIN pg_type t ON t.oid = d.base AND t.typtype <> 'd'
)
SELECT a.attrelid::int8 AS relation, a.attnum AS number, a.attname::text AS name,
       format_type(t.oid, -1) AS base_type,
       format('%s.%I', t.typnamespace::regnamespace, t.typname) AS internal_type,
       CASE WHEN t.typname = 'bpchar' THEN greatest(a.atttypmod, d.modifier) - 4 END AS padded_length,
       t.typcategory::text AS category,
       CASE WHEN t.typtype = 'b' AND t.typcategory <> 'A' THEN t.typnamespace::regnamespace::text ELSE 'pg_catalog' END AS operators,
       a.attnotnull OR coalesce(d.not_null, false) AS not_null,
       a.attgenerated <> '' AS generated,
       nullif(a.attcollation, 0)::regcollation::text AS collation,
       coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation), true) AS deterministic,
       EXISTS (SELECT FROM pg_constraint WHERE conrelid = a.attrelid AND contype = 'c' AND a.attnum = ANY (conkey)) AS has_check
FROM pg_attribute a LEFT JOIN bases d ON d.oid = a.atttypid JOIN pg_type t ON t.oid = coalesce(d.base, a.atttypid)
WHERE a.attrelid = ANY ($1::int8[]::oid[]) AND a.attnum > 0 AND NOT a.attisdropped
ORDER BY a.attrelid, a.attnum
