"""What each GPU can do."""
