-- For each relation in $1, a hash that changes with anything that a delete from it relies on. Each foreign key that
-- refers to a table has a trigger on it, so the keys are found through an index.
SELECT c.oid::int8, encode(sha256(convert_to(concat_ws('|', c.relname, c.relnamespace, c.relrowsecurity, c.relforcerowsecurity,
    ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid ORDER BY 1),
    ARRAY(SELECT (attname, atttypid, attcollation) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
    ARRAY(SELECT (oid, ev_enabled) FROM pg_rewrite WHERE ev_class = c.oid ORDER BY oid),
    ARRAY(SELECT (t.oid, t.tgenabled, t.tgtype, t.tgfoid,
                  (SELECT (relname, relnamespace, relrowsecurity, relforcerowsecurity) FROM pg_class WHERE oid = t.tgconstrrelid),
                  (SELECT ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = k.conrelid AND attnum = ANY (k.conkey) ORDER BY attnum)
                   FROM pg_constraint k WHERE k.oid = t.tgconstraint))
          FROM pg_trigger t WHERE t.tgrelid = c.oid AND t.tgtype & 8 > 0 ORDER BY t.oid)), 'UTF8')), 'hex')
-- The subquery hides the list from the planner, which then keeps one plan for all lists.
FROM pg_class c WHERE c.oid = ANY ((SELECT $1::int8[]::oid[])::oid[])
