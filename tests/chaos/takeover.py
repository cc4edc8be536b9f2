"""Measures how long other workers need to take over the lanes of a killed worker, by the database's clock."""

from servers import Postgres, Session

# Records each time that a worker takes a lane. The table is in the purge's own schema, where tables need no rule.
JOURNAL = """
    CREATE TABLE tenant_purge.takings (job_id uuid, lane integer, seq bigint, worker text, at timestamptz);
    CREATE INDEX ON tenant_purge.takings (job_id, lane, seq);
    CREATE FUNCTION tenant_purge.note_taking() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO tenant_purge.takings
        VALUES (NEW.job_id, NEW.lane, NEW.seq, current_setting('application_name'), clock_timestamp());
        RETURN NULL;
    END $$;
    CREATE TRIGGER note_taking AFTER UPDATE ON tenant_purge.lanes FOR EACH ROW
    WHEN (OLD.state <> 'taken' AND NEW.state = 'taken') EXECUTE FUNCTION tenant_purge.note_taking()"""
# The lanes that were taken within the last second and are still held. A lane that was taken earlier may be left over
# from a storm, with a lease that is about to expire.
HELD = """
    SELECT worker, job_id, lane, seq FROM tenant_purge.lanes JOIN tenant_purge.takings USING (job_id, lane, seq)
    WHERE state = 'taken' AND at > now() - interval '1 second'"""
# When a lane was next taken, or when its job ended if that was sooner. A job can end before the takeover if another of
# its lanes runs out of attempts.
RESUMED_AT = """
    SELECT extract(epoch FROM least(ended_at, (
        SELECT min(at) FROM tenant_purge.takings WHERE job_id = jobs.id AND lane = %s AND seq > %s)))::float
    FROM tenant_purge.jobs WHERE id = %s"""


class Takeovers:
    def __init__(self, postgres: Postgres) -> None:
        self.session = Session(postgres, "app")
        self.session.rows(JOURNAL)

    def busy_workers(self) -> set[str]:
        return {worker for worker, *_ in self.session.rows(HELD)}

    def lanes_of(self, worker: str) -> list[tuple[int, int, object]]:
        return [(lane, seq, job) for holder, job, lane, seq in self.session.rows(HELD) if holder == worker]

    def all_resumed_at(self, lanes: list[tuple[int, int, object]]) -> float | None:
        times = [self.session.value(RESUMED_AT, *lane) for lane in lanes]
        return None if None in times else float(max(times))
