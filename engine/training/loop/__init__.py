"""The whole run that `engine.train` and the train command make from a config."""
