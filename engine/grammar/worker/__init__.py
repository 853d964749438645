"""In the worker: following each sequence through its grammar."""
