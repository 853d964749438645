"""The built-in middleware. It is written on the public API alone."""
