# Reviews as the pieces of a Hugging Face tokenizer, which wordpieces.py calls.
source:
  files: "{{ csv }}"
functions: wordpieces.py
filter: not is_missing(text)
deduplicate: [text]
split:
  by: text
  fractions: {train: 0.8, val: 0.1, test: 0.1}
features:
  # The vocabulary keeps the embedding table to the pieces that these reviews use.
  ids: >-
    pad(vocabulary(wordpieces(replace(text, "<br />", " "), "{{ tokenizer }}")[-400:],
                   min_count=3, reserve=1, oov_buckets=1), 400)
  label: label
labels: [label]
output:
  path: "{{ out }}"
