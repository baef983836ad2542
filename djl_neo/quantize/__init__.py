"""The quantizer: GPTQ, YAQA, smoothing and the walk over the layers. Knows nothing of DJL, options or runtimes."""
