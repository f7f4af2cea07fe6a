from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from sklearn.preprocessing import OneHotEncoder

from shardmill.core.columns import Texts
from shardmill.core.errors import SpecError
from shardmill.core.kernels.fingerprint import fingerprint
from shardmill.dataset.fitted import Fitted
from tests.transforms.fitting import compute, fit, rows_of

random = np.random.default_rng(2)
WORDS = [b"w%d" % number for number in random.zipf(1.5, 300)]


def ranked(tokens):
    counts = Counter(tokens)
    return sorted(counts, key=lambda token: (counts[token], token), reverse=True)


def test_fingerprints_equal_tensorflow_at_every_length():
    strings = [random.bytes(length) for length in range(301)]
    expected = tf.fingerprint(tf.constant(strings)).numpy().view(np.uint64).ravel()
    assert fingerprint(*Texts.from_list(strings).buffers()).tolist() == expected.tolist()


@pytest.mark.parametrize("buckets", [1, 97, 2**63 - 1])
def test_hash_bucket_equals_tensorflow(buckets):
    numbers = [-(2**63), -1, 0, 12]
    for values, texts in [(WORDS, WORDS), (numbers, list(map(str, numbers)))]:
        expected = tf.strings.to_hash_bucket_fast(texts, buckets).numpy().tolist()
        assert compute(f"hash_bucket(x, {buckets})", {"x": values}) == expected


@pytest.mark.parametrize(("top_k", "min_count", "oov"), [(None, 1, 0), (5, 1, 3), (50, 3, 1)])
def test_vocabulary_equals_a_tensorflow_table(top_k, min_count, oov):
    kept = [word for word in ranked(WORDS) if WORDS.count(word) >= min_count][:top_k]
    entries = tf.lookup.KeyValueTensorInitializer(kept, np.arange(len(kept)))
    oracle = (
        tf.lookup.StaticVocabularyTable(entries, oov)
        if oov
        else tf.lookup.StaticHashTable(entries, -1)
    )
    test = [*WORDS, b"new", b""]
    call = f"vocabulary(x, top_k={top_k}, min_count={min_count}, oov_buckets={oov})"
    assert compute(call, {"x": WORDS}, {"x": test}) == oracle[tf.constant(test)].numpy().tolist()


def test_each_key_has_its_own_vocabulary():
    keys = random.choice(["a", "b"], 300)
    orders = {key: ranked(np.array(WORDS)[keys == key].tolist())[:4] for key in "ab"}
    expected = [
        orders[key].index(word) if word in orders[key] else 4
        for word, key in zip(WORDS, keys, strict=True)
    ]
    call = "vocabulary(x, per=k, top_k=4, oov_buckets=1)"
    assert compute(call, {"x": WORDS, "k": keys}) == expected


def test_lists_tensors_and_integers_have_vocabularies():
    assert compute("vocabulary(x)", {"x": [["a", "b"], None, ["a"]]}) == [[0, 1], None, [0]]
    assert compute("vocabulary(x)", {"x": np.array([["a", "b"], ["a", "c"]])}) == [[0, 2], [0, 1]]
    assert compute("vocabulary(x)", {"x": [10, 9, 7, 7]}) == [2, 1, 0, 0]  # "9" is above "10".


def test_an_empty_vocabulary_knows_no_token():
    assert compute("vocabulary(x, min_count=9)", {"x": ["a"]}) == [-1]
    assert compute("vocabulary(x, min_count=9, oov_buckets=1)", {"x": ["a"]}) == [0]
    assert compute("one_hot(vocabulary(x, min_count=9, oov_buckets=2))", {"x": ["a"]}) == [[0, 1]]


def test_odd_tokens_keep_their_ids_through_saving(tmp_path):
    data = {"x": [b"", b"a\nb", b"\r", b"\xff", b"a", b"a\0"]}
    fit("vocabulary(x)", data).save(str(tmp_path))
    loaded = Fitted.load(str(tmp_path))
    ids = loaded.program.apply(rows_of(data), loaded.tables)[0].columns["out"].values
    assert ids.tolist() == [ranked(data["x"]).index(token) for token in data["x"]]


def test_one_hot_equals_scikit_learn():
    test = [*WORDS[:20], b"new"]
    oracle = OneHotEncoder(
        categories=[[word.decode() for word in ranked(WORDS)]], handle_unknown="ignore"
    )
    expected = oracle.fit_transform([[word.decode()] for word in test]).toarray().tolist()
    assert compute("one_hot(vocabulary(x))", {"x": WORDS}, {"x": test}) == expected
    assert compute("one_hot(x, 2)", {"x": [[1, 2], []]}) == [[[0, 1], [0, 0]], []]
    assert compute("one_hot(bucketize(x, 2))", {"x": [1, 2]}) == [[1, 0], [0, 1]]


def test_cross_equals_tensorflow():
    lists = [tf.ragged.constant([["a"], [""]]), tf.ragged.constant([[7], [-1]], tf.int64)]
    expected = tf.ragged.cross(lists).values
    data = {"k": ["a", ""], "i": [7, -1]}
    assert compute("cross(k, i)", data) == expected.numpy().tolist()
    hashed = tf.strings.to_hash_bucket_fast(expected, 50).numpy().tolist()
    assert compute("cross(k, i, num_buckets=50)", data) == hashed


def test_tokens_equal_python():
    texts = [b"", b" a  b\t", None, b"c", b"d\n\v\f\re\xa0\x85\x1cf\0", b"   "]
    assert compute("tokens(x)", {"x": texts}) == [None if t is None else t.split() for t in texts]


def test_lookup_in_a_table():
    data = {"k": ["b", "z", None], "i": [2, 3, 4]}
    assert compute('lookup(k, ["a", "b"])', data) == [1, -1, None]
    assert compute('lookup(k, {"b": 0.5}, default=9)', data) == [0.5, 9, None]
    assert compute('lookup(i, {2: "two"}, default="")', data) == [b"two", b"", b""]
    assert compute("lookup(i / 2, {1: 7, 1.5: 8})", data) == [7, 8, -1]
    assert compute('lookup(k, {"b": [1, 2]}, default=[0, 0])', data) == [[1, 2], [0, 0], None]


@pytest.mark.parametrize("content", [b"a\n7\n", b"a\r\n7", b"\xef\xbb\xbfa\n7\n\n"])
def test_lookup_in_a_file(tmp_path, content):
    (tmp_path / "words.txt").write_bytes(content)
    data = {"k": ["a", "7", "b"], "i": [7, 7, 0]}
    assert compute('lookup(k, file="words.txt")', data, folder=tmp_path) == [0, 1, -1]
    assert compute('lookup(i, file="words.txt")', data, folder=tmp_path) == [1, 1, -1]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ('lookup(k, ["a", "a"])', "more than once"),
        ("lookup(x, [1, 1.0])", "more than once"),
        ("lookup(k, [1])", "cannot be 1"),
        ('lookup(k, {"a": "b"})', "needs a default of text"),
        ('lookup(k, file="absent.txt")', "cannot read"),
        ("vocabulary(x)", "needs text or integers"),
        ("hash_bucket(x, 3)", "text or an integer"),
        ("one_hot(k)", "needs a depth"),
    ],
)
def test_mistakes_are_named(expression, message):
    with pytest.raises(SpecError, match=message):
        fit(expression, {"k": ["a"], "x": [1.5]})


def test_a_repeat_that_only_python_reads_is_refused():
    data = {"s": ["aaa", "a{,2}"]}
    with pytest.raises(SpecError, match=r"write \{0,2\} to repeat"):
        compute('extract(s, "(a{,2})")', data)
    assert compute('extract(s, "(a{0,2})")', data) == [b"aa", b"a"]
    assert compute(r'matches(s, r"a\{,2}")', data) == [0, 1]
