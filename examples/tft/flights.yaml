# `make demo` writes the raw flights. Then: shardmill run examples/tft/flights.yaml
source:
  files: ../flights/raw/flights-*.tfrecord
filter:
  - not is_missing(tailnum) and not is_missing(air_time) and not is_missing(arr_delay)
split:
  by: tailnum
  fractions: {train: 0.8, val: 0.1, test: 0.1}
preprocessing_fn: preprocessing:preprocessing_fn   # preprocessing.py, beside this file
labels: [late]
output:
  path: out/flights
