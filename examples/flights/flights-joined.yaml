# Will a flight be late? Each gets its aircraft, the latest weather, and the flights before it.
source:
  files: raw/tables/flights.csv
join:
  plane: {files: raw/tables/planes.csv, by: tailnum}
  weather: {files: raw/tables/weather.csv, by: origin, as_of: time_hour, within: 3h}
  # Without `files` it is the source itself: the aircraft's last flights that were not cancelled.
  past: {by: tailnum, before: time_hour, rows: 5, filter: not is_missing(dep_delay)}
filter:
  - not is_missing(arr_delay)
split:
  by: tailnum
  fractions: {train: 0.8, val: 0.1, test: 0.1}
features:
  seats: fill_missing(z_score(plane.seats), 0)
  wind: fill_missing(weather.wind_speed, 0)
  usual_delay: fill_missing(row_mean(past.dep_delay), 0)
  route: pad(vocabulary(past.dest, over=dest, reserve=1, oov_buckets=1), 5, side="start")
  late: arr_delay > 15
labels: [late]
output:
  path: out/flights-joined
