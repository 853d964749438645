"""From what a request asks of its reply to one grammar, and a check of the finished reply."""
