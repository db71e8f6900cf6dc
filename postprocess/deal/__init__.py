"""Records for schemas too large for a dense table, dealt from each parent to its children."""
