"""Makes the corrected copy of an annotation file that `d2-guard fix` writes."""
