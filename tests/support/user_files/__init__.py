"""Files that runs load by their path. Their folder joins sys.path, so it must hide no optional library."""
