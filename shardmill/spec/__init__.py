"""A job as its user describes it: the models of a spec's sections, its YAML and its variables."""
