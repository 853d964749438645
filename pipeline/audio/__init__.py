"""From the bytes of a sound to its transcript, for the audio routes and for input steps."""
