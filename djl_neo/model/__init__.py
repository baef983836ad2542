"""Reads any model that transformers knows lazily, finds its structure, and runs it a layer at a time."""
