"""The runner for Google Cloud Dataflow."""
