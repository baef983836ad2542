"""The mathematics of quantization and the loop over layers. Knows nothing of DJL, options or runtimes."""
