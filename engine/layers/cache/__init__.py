"""What the layers remember of a row between the passes that sample its tokens."""
