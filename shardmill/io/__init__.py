"""Sources, the TFRecord and tf.Example codecs, shards and the manifest."""
