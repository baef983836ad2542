"""Number formats as values: their grids, their scales and their packing."""
