# One day of flights. By hand: shardmill run flights.yaml --set day=2013-01-01 --append 2013-01-01
source:
  files: "raw/{{ day }}/flights-*.tfrecord"
filter:
  - not is_missing(tailnum) and not is_missing(arr_delay)
split:
  by: tailnum
  fractions: {train: 0.8, val: 0.1, test: 0.1}
features:
  delay: z_score(dep_delay, per=carrier)
  distance: min_max(distance)
  origin_id: vocabulary(origin)
  late: arr_delay > 15
labels: [late]
output:
  path: out/flights
