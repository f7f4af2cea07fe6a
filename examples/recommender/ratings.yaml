# Which movie will a user rate next? Each rating is an example, with the 20 before it as input.
source:
  files: raw/ratings.csv
join:                    # Many ratings share a second, so the file's order decides among those.
  past: {by: userId, before: timestamp, rows: 20, ties: input_order}
  next: {by: userId, after: timestamp, rows: 2, ties: input_order}
filter:
  - length(past.movieId) > 0
split:                   # Leave the last out: each user's last rating is test, the one before val.
  where:
    test: length(next.movieId) == 0
    val: length(next.movieId) == 1
features:                # Id 0 is padding, and the last id stands for all rare movies.
  movie: vocabulary(movieId, min_count=5, reserve=1, oov_buckets=1)
  seen: pad(vocabulary(past.movieId, over=movieId, min_count=5, reserve=1, oov_buckets=1), 20, side="start")
labels: [movie]
output:
  path: out/ratings
