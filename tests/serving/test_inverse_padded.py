import numpy as np
import pytest
from numpy.testing import assert_allclose

from shardmill import SpecError

DATA = {
    "s": ["a b b", "", "c b a c b"],
    "k": ["x", "x", "y"],
    "l": [[1.0, 3.0], [8.0], [2.0, 4.0, 9.0]],
    "ks": [["x", "y"], ["x"], ["y", "y", "x"]],
}


def inverted(make_transform, expression):
    transform = make_transform(expression, DATA)
    return transform.invert("out", transform.apply(DATA)["out"], keys=DATA)


@pytest.mark.parametrize(
    ("expression", "rows"),
    [
        ("pad(vocabulary(tokens(s), reserve=1), 4)", ["abb_", "____", "cbac"]),
        ('pad(vocabulary(tokens(s), per=k), 4, -1, "start")', ["_abb", "____", "bacb"]),
        ("pad(vocabulary(tokens(s)), 4, -1)[1:]", ["bb_", "___", "bac"]),
        ("pad(vocabulary(tokens(s))[1:], 3, -1)", ["bb_", "___", "bac"]),
        ("one_hot(pad(vocabulary(tokens(s), reserve=1), 4), 4)", ["abb_", "____", "cbac"]),
        ('pad(lookup(tokens(s), ["a", "b", "c"]), 4, -1)', ["abb_", "____", "cbac"]),
        ("vocabulary(pad(tokens(s), 4))", ["abb_", "____", "cbac"]),
    ],
)
def test_padded_ids_go_back_to_tokens(make_transform, expression, rows):
    expected = [[token.strip("_").encode() for token in row] for row in rows]
    assert inverted(make_transform, expression).tolist() == expected


def test_a_parallel_list_of_keys_is_padded_alike(make_transform):
    found = inverted(make_transform, 'pad(z_score(l, per=ks), 2, side="start")')
    assert_allclose([*found[0], found[1, 1], *found[2]], [1, 3, 8, 4, 9], rtol=1e-5)


def test_inside_a_scaler_it_stops_at_the_padded_values(make_transform):
    found = inverted(make_transform, "z_score(pad(log1p(l), 2))")
    assert_allclose(found, np.log1p([[1, 3], [8, 0], [2, 4]]), atol=1e-6)


def test_what_is_padded_must_have_an_inverse(make_transform):
    with pytest.raises(SpecError, match="has no inverse"):
        inverted(make_transform, "pad(bucketize(l, 2), 2, -1)")
