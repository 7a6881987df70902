"""Read weights, groups, covariates and masks, and join them to the data."""
