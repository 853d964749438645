"""Getting a picture from its URL."""
