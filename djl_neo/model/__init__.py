"""Reading a model lazily, and what we know about its architecture."""
