# Click logs: a label, 13 counts and 26 hashed categories, with gaps in both.
source:
  files: raw/day-*.tsv
split:
  fractions: {train: 0.8, val: 0.1, test: 0.1}
features:
  counts: stack(z_score(log1p(clip(fill_missing(cols("i*"), 0), 0))))                  # float32[13]
  ids: stack(vocabulary(fill_missing(cols("c*"), ""), min_count=10, oov_buckets=1))    # int64[26]
  label: label
labels: [label]
output:
  path: out/clicks
