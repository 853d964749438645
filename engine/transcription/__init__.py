"""Speech to text with Whisper, in the worker process."""
