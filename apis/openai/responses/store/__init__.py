"""Where responses are kept: SQLite or PostgreSQL, through SQLAlchemy."""
