"""The built-in input and output processors."""
