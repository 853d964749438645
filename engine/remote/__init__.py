"""Executors that hand token ids to an engine over HTTP."""
