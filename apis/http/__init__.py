"""What every API needs of HTTP. It knows none of them: a `Dialect` speaks for each."""
