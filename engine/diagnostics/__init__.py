"""What `lorafleet doctor` finds out about a machine."""
