-- The least that tenant-purge's role needs. Run it as a superuser in each database that takes part:
--   psql -v role=tenant_purge -v schema=public -f deploy/grants.sql
-- Repeat it for each schema that has tenant data. `tenant-purge check` names whatever is missing.

-- Its own schema, which `migrate` fills.
CREATE SCHEMA IF NOT EXISTS tenant_purge AUTHORIZATION :"role";

-- UPDATE is what PostgreSQL demands for locking a row. It also serves `set_null`, and opening cycles.
GRANT USAGE ON SCHEMA :"schema" TO :"role";
GRANT SELECT, UPDATE, DELETE ON ALL TABLES IN SCHEMA :"schema" TO :"role";

-- For `reapply --apply`, which moves the sequence of the tenants' keys.
GRANT SELECT, UPDATE ON ALL SEQUENCES IN SCHEMA :"schema" TO :"role";

-- Optional: lets the purge check foreign keys as a set, which is several times as fast, and
-- `skip_delete_triggers` needs it. On a hosted service that refuses this grant, use a role that may SET it anyway.
GRANT SET ON PARAMETER session_replication_role TO :"role";

-- Optional: lets a batch notice a deadlock at once, and give way before the application is chosen as its victim.
GRANT SET ON PARAMETER deadlock_timeout TO :"role";

-- Optional: for `settings = { wal_compression = "lz4" }`.
GRANT SET ON PARAMETER wal_compression TO :"role";

-- Optional: lets the purge see how far replicas lag, and rest for them.
GRANT pg_read_all_stats TO :"role";
