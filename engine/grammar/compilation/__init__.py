"""In the fork server's children: compiling a grammar, or translating it for a remote engine."""
