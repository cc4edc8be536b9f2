-- A clock that moves only when the simulation moves it. These functions come before PostgreSQL's own
-- on the search path, so no lease or delay depends on how fast the machine is.
CREATE SCHEMA simulation;
CREATE SEQUENCE simulation.microseconds;
SELECT setval('simulation.microseconds', 1);

CREATE FUNCTION simulation.now() RETURNS timestamptz LANGUAGE sql
RETURN timestamptz '2030-01-01 00:00Z' + pg_sequence_last_value('simulation.microseconds') * interval '1 microsecond';

CREATE FUNCTION simulation.clock_timestamp() RETURNS timestamptz LANGUAGE sql
RETURN timestamptz '2030-01-01 00:00Z' + nextval('simulation.microseconds') * interval '1 microsecond';
