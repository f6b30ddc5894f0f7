"""Our kernels and sharding inside a PEFT model that the user built."""
