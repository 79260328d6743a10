"""Quick private copies of models, to search with."""
