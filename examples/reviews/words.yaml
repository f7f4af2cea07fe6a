# Reviews as ids of their lower-cased words and bigrams. The served model takes the raw text.
source:
  files: "{{ csv }}"
filter: not is_missing(text)
deduplicate: [text]
split:
  by: text
  fractions: {train: 0.8, val: 0.1, test: 0.1}
features:
  # A review's verdict tends to come at its end.
  words: tokens(lower(replace(text, r"<br />|[^\pL\pN']", " ")))[-300:]
  # Id 0 is padding. The marker leaves no review without an id.
  ids: >-
    pad(vocabulary(concat("<s>", words, ngrams(words, 2)),
                   min_count=3, top_k=100000, reserve=1, oov_buckets=1), 600)
  label: label
labels: [label]
output:
  path: "{{ out }}"
