-- Installed in every database that takes part: what must commit together with a batch.

-- Who this database is. A copy inherits the row, and so can tell that it is one.
CREATE TABLE tenant_purge.identity (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    deployment text NOT NULL,
    system_identifier bigint NOT NULL,
    addresses text[] NOT NULL
);

-- Each batch holds its row FOR SHARE, so a worker that wakes up after its job has ended or been
-- replaced removes nothing. A closed row stays, so that such a worker cannot open it again.
CREATE TABLE tenant_purge.authority (
    request_id uuid PRIMARY KEY,
    tenant text NOT NULL,
    job_number integer NOT NULL,
    open boolean NOT NULL
);
CREATE INDEX ON tenant_purge.authority (tenant);

CREATE TABLE tenant_purge.tallies (
    request_id uuid NOT NULL,
    resource text NOT NULL,
    removed bigint NOT NULL,
    -- The lists of saved keys that every batch so far has filled.
    lists text[] NOT NULL,
    -- A batch ran triggers or moved rows, so the tables need another look.
    stirred boolean NOT NULL,
    PRIMARY KEY (request_id, resource)
);

-- What only a removed row could tell: the keys of its children and of what it pointed at.
CREATE TABLE tenant_purge.saved_keys (
    request_id uuid NOT NULL,
    list text COLLATE "C" NOT NULL,
    key text[] COLLATE "C" NOT NULL,
    PRIMARY KEY (request_id, list, key)
);

-- Where a tenant's rows lie in a table in which they are sparse. Only a hint: each batch tests
-- ownership again.
CREATE TABLE tenant_purge.worklists (
    request_id uuid NOT NULL,
    chunk bigint NOT NULL,
    places tid[] NOT NULL,
    PRIMARY KEY (request_id, chunk)
);
