"""From serving.properties, the environment and the command line to typed values."""
