"""What can be done with a trained adapter: try it, or merge it into its base."""
