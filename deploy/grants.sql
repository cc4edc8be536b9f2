-- The minimum privileges of tenant-purge's role. Run it as a superuser in each database that takes part:
--   psql -v role=tenant_purge -v schema=public -f deploy/grants.sql
-- Repeat it for each schema that has tenant data. `tenant-purge check` names whatever is missing.

-- The role's own schema, in which `migrate` creates its tables.
CREATE SCHEMA IF NOT EXISTS tenant_purge AUTHORIZATION :"role";

-- PostgreSQL requires UPDATE for locking a row. The purge also needs it for `set_null`, and to break cycles.
GRANT USAGE ON SCHEMA :"schema" TO :"role";
GRANT SELECT, UPDATE, DELETE ON ALL TABLES IN SCHEMA :"schema" TO :"role";

-- For `reapply --apply`, which advances the sequence of tenant keys.
GRANT SELECT, UPDATE ON ALL SEQUENCES IN SCHEMA :"schema" TO :"role";

-- Optional: lets the purge check foreign keys as a set, which is several times as fast.
-- `skip_delete_triggers` needs it too. If a hosted service refuses this grant, use a role that the service allows to
-- set the parameter without a grant.
GRANT SET ON PARAMETER session_replication_role TO :"role";

-- Optional: lets a batch detect a deadlock at once, and back off before PostgreSQL cancels the application's query.
GRANT SET ON PARAMETER deadlock_timeout TO :"role";

-- Optional: for `settings = { wal_compression = "lz4" }`.
GRANT SET ON PARAMETER wal_compression TO :"role";

-- Optional: lets the purge see how far replicas lag, and wait for them.
GRANT pg_read_all_stats TO :"role";
