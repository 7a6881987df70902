"""Select and transform the values before they are decomposed or projected.

Each step is a module of `steps`, written against `base`. `pipeline` applies the steps to a block,
and `step_fitting` runs the passes that fit them.
"""
