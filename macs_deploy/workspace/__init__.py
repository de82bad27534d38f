"""`annotate`: the whole loop in a browser.

`project` is the folder, and `desk` hands out its patches. Each has a `journal` of edits on disk
and, while it is open, a draft in memory. `coach` decides when to learn, rank and measure, and
`jobs` has a `worker` process do those `chores`. `server`, `guard` and `routes` bring
all that to the `page`.
"""
