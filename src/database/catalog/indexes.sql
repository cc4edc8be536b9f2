SELECT indrelid::int8 AS relation, (indkey::int2[])[0:indnkeyatts - 1] AS columns,
       indisunique AND indpred IS NULL AND indexprs IS NULL AS is_unique, indisprimary AS is_primary,
       indpred IS NOT NULL AS is_partial,
       CASE WHEN indkey[0] = 0 THEN pg_get_indexdef(indexrelid, 1, true) END AS first_expression,
       nullif(indcollation[0], 0)::regcollation::text AS first_collation,
       indpred IS NULL AND EXISTS (
           SELECT FROM pg_opclass o JOIN pg_am m ON m.oid = o.opcmethod, pg_attribute a
           WHERE o.oid = indclass[0] AND o.opcdefault AND m.amname = 'btree'
             AND a.attrelid = indrelid AND a.attnum = indkey[0] AND a.attcollation = indcollation[0]) AS is_plain
FROM pg_index WHERE indisvalid AND indrelid = ANY ($1::int8[]::oid[])
