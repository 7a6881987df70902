"""Many jobs from one YAML file."""
