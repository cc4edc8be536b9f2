-- Lets the application's role call the SQL functions. Run it in the control database, after `tenant-purge migrate`:
--   psql -v role=app -f deploy/application-grants.sql
-- Each function is granted separately: leave out those that the role should not have.

GRANT USAGE ON SCHEMA tenant_purge TO :"role";
GRANT EXECUTE ON FUNCTION tenant_purge.standing TO :"role";
GRANT EXECUTE ON FUNCTION tenant_purge.request TO :"role";
GRANT EXECUTE ON FUNCTION tenant_purge.cancel TO :"role";
