"""TFRecord files of `tf.train.Example`s, which are both read and written."""
