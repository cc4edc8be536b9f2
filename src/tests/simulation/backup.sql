-- Creates `back_up()` and `restore(backup)`, which cover the tables and sequences that exist when this script runs.
-- A restore truncates the application's tables, so that their rows are on the same pages in every run.
DO $write$
DECLARE
    ours regclass[] := ARRAY(SELECT oid FROM pg_class WHERE relkind = 'r' AND relnamespace = 'tenant_purge'::regnamespace
                             AND relname !~ 'migrations$');
    theirs regclass[] := ARRAY(SELECT oid FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace);
    sequences regclass[] := ARRAY(SELECT oid FROM pg_class WHERE relkind = 'S' AND relnamespace = 'tenant_purge'::regnamespace);
BEGIN
    EXECUTE format($$CREATE FUNCTION simulation.back_up() RETURNS text LANGUAGE sql RETURN jsonb_build_object(%s)::text$$,
        array_to_string(
            ARRAY(SELECT format('%1$L, ARRAY(SELECT whole::text FROM %1$s whole)', t) FROM unnest(ours || theirs) t)
            || ARRAY(SELECT format('%1$L, coalesce(pg_sequence_last_value(%1$L), 1)', s) FROM unnest(sequences) s), ', '));
    EXECUTE format($$CREATE FUNCTION simulation.restore(backup jsonb) RETURNS void LANGUAGE plpgsql AS $body$ BEGIN %s; END $body$ $$,
        array_to_string(
            format('TRUNCATE %s', array_to_string(theirs, ', '))
            || ARRAY(SELECT format('DELETE FROM %s', t) FROM unnest(ours) t)
            || ARRAY(SELECT format('IF backup -> %1$L <> ''[]'' THEN INSERT INTO %1$s OVERRIDING SYSTEM VALUE
                                    SELECT (whole::%1$s).* FROM jsonb_array_elements_text(backup -> %1$L) whole; END IF', t)
                     FROM unnest(ours || theirs) t)
            || ARRAY(SELECT format('PERFORM setval(%1$L, (backup -> %1$L)::bigint)', s) FROM unnest(sequences) s), '; '));
END $write$;
