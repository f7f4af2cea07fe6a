"""Looking into data: samples, column profiles, and the HTML page. Nothing here is public."""
