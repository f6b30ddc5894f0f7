"""What is checked and measured before any weights load."""
