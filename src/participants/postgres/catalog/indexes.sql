SELECT indrelid::int8 AS relation, (indkey::int2[])[0:indnkeyatts - 1] AS columns,
       indisunique AND indpred IS NULL AND indexprs IS NULL AS is_unique, indisprimary AS is_primary,
       indpred IS NOT NULL AS is_partial
FROM pg_index WHERE indisvalid AND indrelid = ANY ($1::int8[]::oid[])
