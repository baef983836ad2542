"""From settings, config.json and the GPU to a checked plan, without importing torch or reading a weight."""
