"""Classical heads: fitting them, and lowering them to operators that every engine has."""
