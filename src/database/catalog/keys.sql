-- A partition's copy of its parent's foreign key is left out, since the original stands for it.
SELECT k.conname::text AS name, k.conrelid::int8 AS child, k.confrelid::int8 AS parent,
       k.conkey AS child_columns, k.confkey AS parent_columns,
       k.confdeltype NOT IN ('a', 'r') AS changes_children, k.confdeltype IN ('n', 'd') AS keeps_child,
       k.convalidated AS validated, k.confmatchtype = 'f' AS match_full,
       (SELECT json_agg(json_build_object(
                   'name', format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname),
                   'left', CASE WHEN l.typtype <> 'p' THEN format_type(l.oid, -1) END,
                   'right', CASE WHEN r.typtype <> 'p' THEN format_type(r.oid, -1) END) ORDER BY position)
        FROM unnest(k.conpfeqop) WITH ORDINALITY e(oid, position)
        JOIN pg_operator o USING (oid) JOIN pg_type l ON l.oid = o.oprleft JOIN pg_type r ON r.oid = o.oprright) AS operators
FROM pg_constraint k
WHERE k.contype = 'f' AND k.conparentid = 0
ORDER BY k.conname, k.conrelid::regclass::text
