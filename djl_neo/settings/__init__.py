"""Turns serving.properties, the environment and the command line into typed settings."""
