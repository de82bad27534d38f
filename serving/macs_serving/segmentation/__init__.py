"""From a membrane map to cells in an image, and to neurons in a volume.

`fragments` cuts the map into pieces that are too small, `graph` records how they touch, and
`agglomeration` joins them. Those three work on arrays. For a volume, `cutting`, `joining` and
`numbering` run them block by block, and `job` runs those in turn.
"""
