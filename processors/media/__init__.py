"""Where the pictures, sounds and files of a request may come from."""
