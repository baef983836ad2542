"""Number formats as values: their grids, scales and packing, and how each stored layout spells them.

Other packages ask a format or a scheme about its properties, and never for its name.
"""
