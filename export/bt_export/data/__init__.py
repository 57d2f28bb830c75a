"""From class folders and manifests to labelled, grouped and split slices."""
