"""In the server: images become pixels, and placeholders become the model's tokens."""
