"""A local endpoint: the stored checkpoint, run by torch, behind the schemas of LMI."""
