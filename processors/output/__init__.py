"""One module for each output step that a chain can name."""
