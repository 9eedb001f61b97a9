"""`fuse`: rewrites a function so that each `for` loop offers its steps to `loops/`, and otherwise runs as written."""
