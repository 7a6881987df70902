"""Choose a solver, run it, and fall back to another plan when it reports a reason."""
