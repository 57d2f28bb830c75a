"""`bt serve`: a DICOM node, an HTTP service and a watched folder, over one model and one spool."""
