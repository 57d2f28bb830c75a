"""The one reader: paths in, grey slices out. Nothing here knows about models."""
