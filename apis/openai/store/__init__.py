"""Where responses, conversations, files and batches are kept: SQLite or PostgreSQL."""
