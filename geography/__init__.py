"""The public tree of areas, its overlays, and the cuts that fit one to the other."""
