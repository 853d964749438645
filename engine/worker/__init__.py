"""The process that runs a local model: its entry point, its loader and the engine loop."""
