"""Images for the local executor: prepared in the server, encoded in the worker."""
