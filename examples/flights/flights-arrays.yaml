# The job of flights.yaml, on aligned .npy arrays. There a missing float is NaN, and missing text is empty.
source:
  arrays:                              # a glob a column; files are paired in sorted order
    carrier: raw/carrier-*.npy
    tailnum: raw/tailnum-*.npy
    origin: raw/origin-*.npy
    flight: raw/flight-*.npy
    distance: raw/distance-*.npy
    dep_delay: raw/dep_delay-*.npy
    arr_delay: raw/arr_delay-*.npy
    air_time: raw/air_time-*.npy
filter:
  - distance > 0
  - tailnum != "" and not is_nan(arr_delay)
split:
  by: tailnum
  fractions: {train: 0.8, val: 0.1, test: 0.1}
features:
  delay: z_score(dep_delay, per=carrier)
  distance: min_max(distance)
  origin_id: vocabulary(origin)
  centred: air_time - mean(air_time)
  flight: flight
  late: arr_delay > 15
labels: [late]
output:
  path: out/flights-arrays
