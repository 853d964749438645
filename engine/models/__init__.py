"""The ways to run a model, from the fastest to the most general."""
