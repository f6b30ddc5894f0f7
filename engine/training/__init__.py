"""The library's verbs, and the loop that the train command runs."""
