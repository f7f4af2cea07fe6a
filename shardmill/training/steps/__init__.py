"""Steps to apply to a `tf.data` input: selecting rows, and batching sequences and images."""
