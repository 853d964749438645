-- The tables that format 2 made on PostgreSQL.
CREATE TABLE tokenlane_settings ( version INTEGER NOT NULL, encryption_key BYTEA NOT NULL );
CREATE TABLE tokenlane_items ( key BYTEA NOT NULL, parent BYTEA, id BYTEA NOT NULL, generated BOOLEAN NOT NULL, size BIGINT NOT NULL, body BYTEA NOT NULL, owner VARCHAR(64) DEFAULT '' NOT NULL, PRIMARY KEY (key), FOREIGN KEY(parent) REFERENCES tokenlane_items (key) );
CREATE INDEX ix_tokenlane_items_parent ON tokenlane_items (parent);
CREATE INDEX ix_tokenlane_items_id ON tokenlane_items (id);
CREATE TABLE tokenlane_responses ( id VARCHAR(64) NOT NULL, created_at DOUBLE PRECISION NOT NULL, status VARCHAR(16) NOT NULL, lease_until DOUBLE PRECISION, last_input BYTEA, last_output BYTEA, size BIGINT NOT NULL, body BYTEA NOT NULL, owner VARCHAR(64) DEFAULT '' NOT NULL, PRIMARY KEY (id), FOREIGN KEY(last_input) REFERENCES tokenlane_items (key), FOREIGN KEY(last_output) REFERENCES tokenlane_items (key) );
CREATE INDEX ix_tokenlane_responses_created_at ON tokenlane_responses (created_at);
CREATE INDEX ix_tokenlane_responses_last_input ON tokenlane_responses (last_input);
CREATE INDEX ix_tokenlane_responses_last_output ON tokenlane_responses (last_output);
CREATE TABLE tokenlane_events ( response_id VARCHAR(64) NOT NULL, last_number INTEGER NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (response_id, last_number), FOREIGN KEY(response_id) REFERENCES tokenlane_responses (id) ON DELETE CASCADE );
