"""The public tree of areas, its overlays, and alignment of one with the other."""
