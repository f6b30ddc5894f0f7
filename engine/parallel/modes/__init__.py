"""One file for each way of dividing the work among ranks."""
