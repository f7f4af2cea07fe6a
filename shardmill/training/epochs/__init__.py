"""What an epoch reads, whichever reader reads it. Nothing here needs a framework."""
