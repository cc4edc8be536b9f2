SELECT conrelid::int8 AS relation, conname::text AS name, pg_get_expr(conbin, conrelid) AS condition,
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey)) AS columns
FROM pg_constraint
-- A constraint that reads the whole row or a system column cannot be tried on other values, and is left out.
WHERE contype = 'c' AND conislocal AND 0 < ALL (conkey) AND conrelid = ANY ($1::int8[]::oid[])
ORDER BY conname
