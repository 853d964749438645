"""Executors. Only the worker process of the local one imports torch."""
