"""Makes a checked plan from settings, config.json and the GPU, without importing torch or reading a weight."""
