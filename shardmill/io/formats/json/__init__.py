"""JSON files: an object on each line, or one array of objects."""
