import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from shardmill import SpecError
from shardmill.training import (
    decode_images,
    paired_views,
    rescale_images,
    save_poor_boxes,
    save_samples,
    save_view_pairs,
)

STEADY = {"rotation": 0, "brightness": 0, "contrast": (1, 1), "saturation": (1, 1), "hue": 0}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def labelled(images):
    return tf.data.Dataset.from_tensor_slices({"image": images, "label": np.arange(len(images))})


def views(images, **options):
    step = paired_views(batch_size=len(images), **options)
    return next(labelled(images).apply(step).as_numpy_iterator())


def encoded(pixels, kind):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return stream.getvalue()


def ramps(count):
    """Images whose first two channels are a pixel's row and column, in 100ths."""
    return np.tile(np.stack(np.mgrid[:28, :28], axis=-1).astype(np.float32) / 100, (count, 1, 1, 1))


def test_png_and_jpeg_decode_as_in_pillow():
    files = [encoded(noise(8, 6, 3), "PNG"), encoded(np.full((8, 6), 90, np.uint8), "JPEG")]
    expected = np.stack([Image.open(io.BytesIO(file)).convert("RGB") for file in files])
    single = [row["image"] for row in labelled(files).apply(decode_images())]
    [batch] = labelled(files).batch(2).apply(decode_images())
    assert np.array_equal(single, expected) and np.array_equal(batch["image"], expected)


def test_images_of_different_sizes_decode_to_one():
    files = [encoded(np.full(shape, 77, np.uint8), "PNG") for shape in ((9, 9), (3, 20))]
    batches = labelled(files).batch(2).apply(decode_images(channels=1, size=(4, 5)))
    assert batches.element_spec["image"].shape.as_list() == [None, 4, 5, 1]
    assert np.all(next(iter(batches))["image"] == 77)


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float64", 1)])
def test_rescaling_goes_by_dtype(dtype, white):
    [row] = labelled(np.array([[0, white]], dtype)).apply(rescale_images()).as_numpy_iterator()
    assert row["image"].dtype == np.float32 and row["image"] == pytest.approx([0, 1])


def test_images_that_would_come_out_wrong_are_refused():
    with pytest.raises(SpecError, match="int64 does not tell"):
        labelled(np.int64([[255]])).apply(rescale_images())
    with pytest.raises(SpecError, match="pass batch_size"):
        labelled(noise(4, 28, 28, 1)).apply(paired_views())
    with pytest.raises(SpecError, match="smaller than a crop of 24"):
        views(noise(4, 8, 8))


def test_evaluation_gives_the_central_crop_and_no_views():
    images = noise(3, 28, 28)
    batch = views(images, training=False)
    expected = tf.image.resize(images[:, 4:24, 4:24, None] / 255, (24, 24))
    np.testing.assert_allclose(batch["x"], expected, atol=1e-6)
    assert batch["gx"].shape == (0, 24, 24, 1)


def test_views_are_the_batch_tiled():
    shades = np.float32([0.1, 0.5, 0.9])
    batch = views(np.ones((3, 28, 28, 3), np.float32) * shades[:, None, None, None], **STEADY)
    assert batch["label"].tolist() == [0, 1, 2]
    assert batch["x"].mean(axis=(1, 2, 3)) == pytest.approx(shades, abs=1e-4)
    assert batch["gx"].mean(axis=(1, 2, 3)) == pytest.approx(np.tile(shades, 5), abs=1e-4)


def test_x_is_a_central_or_a_random_crop():
    x = views(ramps(2000), size=20, sample_repeats=1)["x"]
    corners = np.round(x[:, 0, 0] * 100)
    assert len(np.unique(corners, axis=0)) == 9 * 9
    assert 0.45 < np.mean((corners == 4).all(axis=1)) < 0.56
    np.testing.assert_allclose(x - x[:, :1, :1], ramps(2000)[:, :20, :20], atol=1e-6)


def test_an_unrotated_view_is_a_resized_crop():
    images = noise(1, 28, 28, 1)
    windows = np.lib.stride_tricks.sliding_window_view(images[0, ..., 0] / 255, (16, 16))
    resized = tf.image.resize(windows.reshape(-1, 16, 16, 1), (24, 24)).numpy()
    for view in views(images, view_crops=[16], **STEADY)["gx"]:
        # At its edge, resizing repeats pixels where a view reads their real neighbours.
        assert np.abs(resized - view)[:, 1:-1, 1:-1].max(axis=(1, 2, 3)).min() < 1e-4


def test_each_view_has_its_own_rotation_and_crop():
    gx = views(ramps(1), sample_repeats=2000, **{**STEADY, "rotation": 25})["gx"]
    down, across = ((gx[:, 12, 13] - gx[:, 12, 12]) * 100).T
    angles, sides = np.degrees(np.arctan2(down, across)), np.hypot(down, across) * 24
    assert 0.45 < np.mean(np.abs(angles) < 0.01) < 0.55
    assert [angles.min(), angles.max()] == pytest.approx([-25, 25], abs=0.5)
    assert set(np.round(sides, 1)) == {16, 20, 24}


@pytest.mark.parametrize(
    ("change", "adjust"),
    [
        ({"contrast": (0.7, 0.7)}, lambda x: tf.image.adjust_contrast(x, 0.7)),
        ({"saturation": (1.3, 1.3)}, lambda x: tf.image.adjust_saturation(x, 1.3)),
    ],
)
def test_colour_changes_match_tensorflow(change, adjust):
    batch = views(noise(2, 24, 24, 3), crop=24, view_crops=[24], **{**STEADY, **change})
    np.testing.assert_allclose(batch["gx"][:2], adjust(batch["x"]), atol=1e-4)


def test_brightness_and_hue_cover_their_ranges():
    options = {**STEADY, "sample_repeats": 500}
    grey = views(np.full((1, 28, 28), 0.5), **{**options, "brightness": 0.4})["gx"]
    assert [grey.min(), grey.max()] == pytest.approx([0.1, 0.9], abs=0.01)
    green = views(np.ones((1, 28, 28, 3)) * [0, 1, 0], **{**options, "hue": 0.125})["gx"]
    turns = tf.image.rgb_to_hsv(green).numpy()[..., 0] - 1 / 3
    assert [turns.min(), turns.max()] == pytest.approx([-0.125, 0.125], abs=0.005)


def test_views_change_with_the_epoch_and_repeat_with_the_seed():
    def two_epochs(seed):
        dataset = labelled(noise(2, 28, 28)).batch(2).apply(paired_views(seed=seed))
        return np.stack([batch["gx"] for _ in range(2) for batch in dataset])

    first = two_epochs(0)
    assert not np.array_equal(first[0], first[1])
    assert np.array_equal(first, two_epochs(0)) and not np.array_equal(first, two_epochs(1))


def count_pixels(path, colour):
    return (np.asarray(Image.open(path).convert("RGB")) == colour).all(axis=-1).sum()


def test_grids_show_the_images(tmp_path):
    blue = np.zeros((3, 28, 28, 3), np.uint8) + np.uint8([0, 0, 255])
    batches = tf.data.Dataset.from_tensor_slices({"image": blue, "label": ["$a^$", "b", "c"]})
    save_samples(batches.batch(2), tmp_path / "three.png", grid=(2, 2))
    save_samples(batches.batch(2).take(1), tmp_path / "two.png", grid=(2, 2))
    save_view_pairs(batches.apply(paired_views(batch_size=3, **STEADY)), tmp_path / "views.png")
    three, two, pairs = (
        count_pixels(tmp_path / f"{name}.png", (0, 0, 255)) for name in ("three", "two", "views")
    )
    assert three / two == pytest.approx(3 / 2, rel=0.1)
    assert pairs / two == pytest.approx(18 / 2, rel=0.3)


def test_only_positive_examples_with_poor_boxes_are_drawn(tmp_path):
    expected = np.float32([[0.2, 0.2, 0.6, 0.6]] * 5)
    shifts = np.float32([0, 0.2, 0.3, 0.1, np.nan])[:, None] * np.float32([0, 1, 0, 1])
    examples = {"image": np.zeros((5, 16, 16)), "box": expected, "label": [1, 1, 0, 1, 1]}
    batches = tf.data.Dataset.from_tensors(examples)

    def draw(**options):
        def predict(images):
            return np.full((5, 1), 0.9), expected + shifts

        return save_poor_boxes(batches, predict, tmp_path / "boxes.png", **options)

    assert draw(grid=(1, 3)) == pytest.approx([1 / 3, 0])
    assert draw(threshold=0.7, grid=(1, 2)) == pytest.approx([1 / 3, 3 / 5])
    assert count_pixels(tmp_path / "boxes.png", (255, 0, 0)) > 50
    assert count_pixels(tmp_path / "boxes.png", (0, 192, 0)) > 50
