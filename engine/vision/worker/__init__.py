"""In the worker: pixels become features, at their places in a sequence."""
