"""Plain text files, and what CSV and JSON share with them."""
