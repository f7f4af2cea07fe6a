"""From a dataset or from `.npy` files to a `tf.data` input."""
