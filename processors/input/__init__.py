"""One module for each input step that a chain can name, and `constrain`, which follows them."""
