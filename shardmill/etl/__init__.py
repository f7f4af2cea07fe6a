"""The job: its spec, its plan and its Beam pipeline."""
