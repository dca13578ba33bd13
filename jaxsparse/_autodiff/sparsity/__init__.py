"""Finds which arrays of a gradient's jaxpr are sparse, and computes them as rows.

* `interpreter.py` replays the jaxpr, with one rule from `rules/` for each primitive.
* `values.py` defines what is known about each array.
* `products.py` and `product_rules.py` recognise pooling that is written with plain indexing.
* `uses.py` reads the forward pass for what the gradient alone does not show.
"""
