"""The frozen base: finding its files, reading them, and storing its matrices."""
