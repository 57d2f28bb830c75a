"""The `bt-export` command."""
