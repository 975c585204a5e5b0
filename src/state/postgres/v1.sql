-- Times are milliseconds since 1970. An id is a digest of the trigger's name, then one of the key.

-- A definition with no value was removed, which the replicas learn from this row before it is swept.
CREATE TABLE definitions (
    kind smallint,
    name text COLLATE "C",
    value bytea,
    revision bigint NOT NULL UNIQUE,
    PRIMARY KEY (kind, name)
);

-- One row. Its lock makes revisions commit in order. `turnover` rises when a trigger is let go.
CREATE TABLE counters (revision bigint NOT NULL, turnover bigint NOT NULL);
INSERT INTO counters VALUES (0, 0);

CREATE TABLE history (id bytea PRIMARY KEY, completed boolean NOT NULL, expires bigint NOT NULL);
CREATE INDEX ON history (expires);

CREATE TABLE joins (
    id bytea PRIMARY KEY,
    trigger text COLLATE "C" NOT NULL,
    key bytea NOT NULL,
    expires bigint,
    value bytea NOT NULL
);
CREATE INDEX ON joins (trigger, substr(key, 1, 1024));
CREATE INDEX ON joins (trigger, expires) WHERE expires IS NOT NULL;

-- `id` is the join's. `source` and `body` are digests.
CREATE TABLE parts (id bytea, source bytea, body bytea, value bytea NOT NULL, PRIMARY KEY (id, source));
CREATE INDEX ON parts (body) WHERE body IS NOT NULL;

CREATE TABLE replicas (
    term bigint PRIMARY KEY,
    lease_millis bigint NOT NULL,
    beat bigint NOT NULL DEFAULT 0,
    followed bigint NOT NULL DEFAULT 0,
    services text[] NOT NULL DEFAULT '{}',
    unfit text[] NOT NULL DEFAULT '{}',
    -- A digest of what its configuration file declares; null until it has told.
    declared text
);

-- The last group of writes that a replica committed. Apart, so that no write holds up a heartbeat.
CREATE TABLE writers (
    term bigint PRIMARY KEY REFERENCES replicas ON DELETE CASCADE,
    sequence bigint NOT NULL DEFAULT 0
);

CREATE TABLE claims (key bigint PRIMARY KEY, term bigint NOT NULL);
