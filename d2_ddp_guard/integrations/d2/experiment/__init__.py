"""Tests mappers by running them on real records whose images are replaced by synthetic "paintings".

A painting is a plain background with rectangles in a known colour, which can be found again in the mapper's output.
"""
