-- For `rows_per_second`: until when the batches so far, of all workers, have used up the allowance.
CREATE TABLE tenant_purge.pace (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    spent_until timestamptz NOT NULL
);
INSERT INTO tenant_purge.pace (spent_until) VALUES (now());
