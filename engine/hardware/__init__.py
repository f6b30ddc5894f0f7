"""What each card can do."""
