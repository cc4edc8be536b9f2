-- What the application's own role needs, beside the tenant table. Run it after `tenant-purge migrate`:
--   psql -v role=app -f deploy/application-grants.sql
-- Each function is granted on its own: leave out those that the role should not have.

GRANT USAGE ON SCHEMA tenant_purge TO :"role";
GRANT EXECUTE ON FUNCTION tenant_purge.standing TO :"role";
GRANT EXECUTE ON FUNCTION tenant_purge.request TO :"role";
GRANT EXECUTE ON FUNCTION tenant_purge.cancel TO :"role";
