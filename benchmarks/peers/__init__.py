"""The same jobs without shardmill, each written to be as fast as its tools allow."""
