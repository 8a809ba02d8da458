-- Times are seconds since 1970, flags are 0 or 1, and `search` holds names in one letter case.

CREATE TABLE replicas (
    id TEXT PRIMARY KEY,
    seen DOUBLE PRECISION NOT NULL,
    stopped INTEGER NOT NULL
);

CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    search TEXT NOT NULL,
    role TEXT NOT NULL,
    created DOUBLE PRECISION NOT NULL,
    expires DOUBLE PRECISION,
    revoked DOUBLE PRECISION
);
CREATE UNIQUE INDEX tokens_by_name ON tokens (name) WHERE revoked IS NULL;

CREATE TABLE enrolments (
    id TEXT PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    name TEXT,
    search TEXT NOT NULL,
    labels TEXT NOT NULL,
    created DOUBLE PRECISION NOT NULL,
    expires DOUBLE PRECISION NOT NULL,
    revoked INTEGER NOT NULL DEFAULT 0,
    spoke TEXT
);
CREATE INDEX enrolments_by_age ON enrolments (created, id);

-- What each poll rewrites. `last_seen` is in no index, so that this stays cheap.
CREATE TABLE spokes (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    credential TEXT UNIQUE,
    state TEXT NOT NULL,
    last_seen DOUBLE PRECISION NOT NULL,
    -- Of the last inventory, of the process that takes orders, and of the one that did before.
    session TEXT,
    polling_session TEXT,
    displaced_session TEXT,
    slots INTEGER NOT NULL DEFAULT 1,
    max_jobs INTEGER
);

CREATE TABLE spoke_details (
    id TEXT PRIMARY KEY REFERENCES spokes ON DELETE CASCADE,
    search TEXT NOT NULL,
    enrolled DOUBLE PRECISION NOT NULL,
    -- The last inventory, without its sources.
    inventory TEXT NOT NULL,
    given_labels TEXT NOT NULL,
    labels TEXT NOT NULL,
    label_lines TEXT NOT NULL
);

CREATE TABLE repositories (
    id TEXT PRIMARY KEY,
    location TEXT NOT NULL,
    search TEXT NOT NULL,
    max_jobs INTEGER
);
CREATE INDEX repositories_with_limits ON repositories (id) WHERE max_jobs IS NOT NULL;

CREATE TABLE spoke_repositories (
    spoke TEXT NOT NULL REFERENCES spokes ON DELETE CASCADE,
    name TEXT NOT NULL,
    repository TEXT NOT NULL,
    PRIMARY KEY (spoke, name)
);
CREATE INDEX spoke_repositories_by_repository ON spoke_repositories (repository);

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    spoke TEXT NOT NULL REFERENCES spokes ON DELETE CASCADE,
    source TEXT NOT NULL,
    name TEXT NOT NULL,
    -- The start of the name, since an index cannot hold all of a long one.
    sort_key TEXT NOT NULL,
    search TEXT NOT NULL,
    kind TEXT NOT NULL,
    size BIGINT,
    labels TEXT NOT NULL,
    label_lines TEXT NOT NULL,
    gone DOUBLE PRECISION,
    state TEXT NOT NULL DEFAULT 'unprotected',
    last_backup DOUBLE PRECISION,
    last_snapshot TEXT,
    last_repository TEXT,
    last_repository_id TEXT,
    last_drill DOUBLE PRECISION
);
CREATE INDEX volumes_by_spoke ON volumes (spoke);
CREATE INDEX volumes_by_name ON volumes (sort_key, id);
CREATE INDEX volumes_by_state ON volumes (state, sort_key, id);

CREATE TABLE policies (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    search TEXT NOT NULL,
    document TEXT NOT NULL,
    changed DOUBLE PRECISION NOT NULL
);

-- Which policy chooses which volume, and when its objective is missed.
CREATE TABLE coverage (
    policy TEXT NOT NULL,
    volume TEXT NOT NULL REFERENCES volumes ON DELETE CASCADE,
    repository TEXT NOT NULL,
    objective DOUBLE PRECISION,
    -- The newest snapshot's time. While there is none, the time at which the volume was chosen.
    since DOUBLE PRECISION NOT NULL,
    last_snapshot TEXT,
    missed INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (policy, volume)
);
CREATE INDEX coverage_by_volume ON coverage (volume);
CREATE INDEX coverage_by_due ON coverage ((since + objective)) WHERE missed = 0;

CREATE TABLE jobs (
    serial BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    spoke TEXT NOT NULL,
    spoke_name TEXT NOT NULL,
    volume TEXT,
    volume_name TEXT,
    policy TEXT,
    requested_by TEXT NOT NULL,
    search TEXT NOT NULL,
    -- What was asked for, to tell a request that is sent again from another with the same id.
    request TEXT,
    -- No two jobs that have not ended share one.
    turn TEXT,
    task TEXT NOT NULL,
    terms TEXT NOT NULL,
    repository TEXT,
    destination TEXT,
    priority INTEGER NOT NULL,
    created DOUBLE PRECISION NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',
    -- Null from the end of an attempt until the job's workflow has decided what follows.
    not_before DOUBLE PRECISION,
    attempt INTEGER NOT NULL DEFAULT 0,
    attempt_started DOUBLE PRECISION,
    -- Why the last attempt failed: error, fatal, silence or timeout.
    cause TEXT,
    cancelling INTEGER NOT NULL DEFAULT 0,
    -- Whether the spoke has been told to stop the last attempt.
    told INTEGER NOT NULL DEFAULT 0,
    started DOUBLE PRECISION,
    finished DOUBLE PRECISION,
    progress TEXT,
    error TEXT,
    damaged INTEGER NOT NULL DEFAULT 0,
    failures TEXT NOT NULL DEFAULT '[]',
    result TEXT
);
CREATE UNIQUE INDEX jobs_by_turn ON jobs (turn) WHERE finished IS NULL AND turn IS NOT NULL;
-- On an expression, so that only what asks for it uses it. By day no job is queued, so the planner
-- would take it to find one spoke's jobs, and at night read the whole backlog for each poll.
CREATE INDEX jobs_by_state ON jobs ((state || ''), serial);
CREATE INDEX jobs_by_spoke ON jobs (spoke, state, serial);
CREATE INDEX jobs_by_volume ON jobs (volume, serial) WHERE volume IS NOT NULL;
CREATE INDEX jobs_by_policy ON jobs (policy, serial) WHERE policy IS NOT NULL;
CREATE INDEX jobs_by_repository ON jobs (repository, state, not_before) WHERE finished IS NULL;
CREATE INDEX jobs_by_destination ON jobs (destination, state, not_before)
    WHERE finished IS NULL AND destination IS NOT NULL;
CREATE INDEX jobs_by_end ON jobs (finished, state) WHERE finished IS NOT NULL;

CREATE TABLE problems (
    id TEXT PRIMARY KEY,
    kind TEXT NOT NULL,
    severity INTEGER NOT NULL,
    since DOUBLE PRECISION NOT NULL,
    message TEXT NOT NULL,
    search TEXT NOT NULL,
    spoke TEXT NOT NULL,
    spoke_name TEXT NOT NULL,
    volume TEXT,
    volume_name TEXT,
    policy TEXT,
    job TEXT,
    job_kind TEXT
);
CREATE INDEX problems_by_severity ON problems (severity, since, id);
CREATE INDEX problems_by_spoke ON problems (spoke);
CREATE INDEX problems_by_volume ON problems (volume, severity);

CREATE TABLE audit (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    time DOUBLE PRECISION NOT NULL,
    actor TEXT NOT NULL,
    address TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    detail TEXT NOT NULL,
    search TEXT NOT NULL,
    allowed INTEGER NOT NULL
);
CREATE INDEX audit_by_time ON audit (time);
