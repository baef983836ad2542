"""Any model that transformers knows, read lazily and run a layer at a time."""
