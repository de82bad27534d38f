"""How good a model is on a lab's own tissue, and whether a round has helped.

`errors` measures one model on labelled patches, `intervals` says how sure those figures are, and
`advice` what follows from them. `report` does all that for each round of a model's history.
`annotators` simulates the people, for `simulate`.
"""
