"""The details of the pipeline's two cached steps, the checkpoint and the deployment."""
