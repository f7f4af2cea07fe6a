# One day of flights. By hand: shardmill run flights.yaml --set day=2013-01-01 --append 2013-01-01
source:
  files: "raw/{{ day }}/flights-*.parquet"
filter:
  - not is_missing(tailnum) and not is_missing(arr_delay)
split:
  by: tailnum
  fractions: {train: 0.8, val: 0.1, test: 0.1}
features:
  delay: z_score(dep_delay, per=carrier)
  distance: min_max(distance)
  origin_id: vocabulary(origin)
  flight_id: vocabulary(flight, oov_buckets=1)
  late: arr_delay > 15
labels: [late]
refit: new  # Each day's new flight numbers get the next free ids.
checks:
  - distance < 6000  # In miles. Honolulu is the farthest.
  - count(flight) > 300
  - warn: mean(arr_delay) < 30
output:
  path: out/flights
