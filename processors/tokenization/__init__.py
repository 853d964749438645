"""What `tokenize` is made of: trust in control tokens, early refusal, and the token cache."""
