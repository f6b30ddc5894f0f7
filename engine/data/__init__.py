"""Files -> examples -> packed micro-batches."""
