"""`d2-guard fix`: a corrected copy of an annotation file."""
