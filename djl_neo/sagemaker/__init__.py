"""Deploys a folder to a SageMaker endpoint, rolls out its later versions, and deletes them."""
