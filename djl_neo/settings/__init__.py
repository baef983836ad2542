"""From serving.properties and the environment to a checked plan, without importing torch or reading a weight."""
