# Each report lists the sensors that answered, and one reading for each, in that sensor's own unit.
source:
  files: raw/reports-*.jsonl
split:
  where:
    test: day >= 25                    # the future is held out
features:
  sensor_id: vocabulary(sensor, oov_buckets=1)
  reading: z_score(reading, per=sensor)                     # one key for each value
  level: bucketize(reading, 4, per=[machine, sensor])       # a row's key, and a value's
  load: min_max(load, per=machine)
  hours_left: z_score(log1p(hours_left), per=machine)
labels: [hours_left]
output:
  path: out/sensors
