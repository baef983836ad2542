"""Number formats as values: their grids, scales and packing, and how each stored layout spells them.

Only this package and the runtimes' rules tell formats apart by name. The others ask a format what to do.
"""
