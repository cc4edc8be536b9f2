-- A fence refuses writes for each key that stands here. The key is cleared once a new tenant may have it, and
-- the row stays, so that a late worker cannot open the authority again.
ALTER TABLE tenant_purge.authority ALTER tenant DROP NOT NULL;
