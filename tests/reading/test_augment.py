"""Batches that decode, resize, crop and augment their rows."""

import multiprocessing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pictures import Image, as_image, by_pillow, encode, photos, pixels, put, same, sound, tone
from servers import serve, stay_on_this_machine
from shell import QUICKEST_START

import h5pack
from h5pack.native.resize import Axis, resize_bilinear

CROP = {"resize": {"image": 16}, "crop": {"image": (12, 12)}}


@pytest.fixture
def arrays():
    arrays = photos(23)
    h5pack.convert("photos", "out.h5", path_field={"y": "photos/([^/]+)/"})
    return arrays


@pytest.fixture
def store(arrays):
    with h5pack.open("out.h5") as store:
        yield store


def written(**fields):
    ragged = [name for name, rows in fields.items() if isinstance(rows, list)]
    with h5pack.Writer("arrays.h5", ragged=ragged) as writer:
        writer.extend(fields)
    return h5pack.open("arrays.h5")


def resized(array, height, width):
    return np.asarray(
        as_image(array).resize((width, len(array)), Image.BILINEAR).resize((width, height), Image.BILINEAR)
    )


def flip(row, rng):
    return {**row, "image": row["image"][:, :: rng.choice([-1, 1])], "luck": rng.random()}


@given(st.data(), *[st.integers(1, 40)] * 4, st.integers(1, 4), st.sampled_from([0, 0.125, 0.5]))
def test_the_kernel_agrees_with_pillow(data, height, width, new_height, new_width, channels, short):
    axes = []
    for length, size in ((height, new_height), (width, new_width)):
        start = data.draw(st.integers(0, size - 1))
        axes.append(Axis(length - short, size, start, data.draw(st.integers(1, size - start))))
    picture = pixels(height, width, channels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("H5PACK_PARSER", "python")
        expected = resize_bilinear(picture, *axes)
    same([resize_bilinear(picture, *axes)], [expected])


def test_a_centred_crop_is_pillows(store, arrays):
    expected = []
    for array in arrays:
        height, width = (16 * side // min(array.shape[:2]) for side in array.shape[:2])
        expected.append(resized(array, height, width)[(height - 12) // 2 :, (width - 12) // 2 :][:12, :12])
    batches = list(store.batches(5, **CROP))
    assert list(batches[0]) == ["image", "y"] and batches[0]["image"].shape == (5, 12, 12, 3)
    same(np.concatenate([batch["image"] for batch in batches]), expected)
    same(
        next(store.batches(23, resize={"image": (9, 40)}))["image"], [resized(each, 9, 40) for each in arrays]
    )


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_smaller_and_stays_close(orientation):
    (exif := Image.Exif())[274] = orientation
    data = put("a.jpg", encode(resized(pixels(6, 8), 600, 803), "JPEG", exif=exif))
    h5pack.convert("a.jpg", "out.h5")
    [found] = next(h5pack.open("out.h5").batches(1, resize={"image": 64}))["image"]
    expected = resized(np.rot90(by_pillow(data), 0 if orientation == 1 else -1), *found.shape[:2])
    assert sorted(found.shape[:2]) == [64, 85] and abs(found - expected.astype(int)).mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_jpeg_does_not_shift_when_it_is_decoded_smaller(orientation):
    (exif := Image.Exif())[274] = orientation
    waves = 127 + 60 * np.sin(np.mgrid[:402, :610] / 30).sum(axis=0)
    put("a.jpg", encode(waves.astype(np.uint8), "JPEG", exif=exif, quality=95))
    h5pack.convert("a.jpg", "out.h5")
    store = h5pack.open("out.h5")
    [found] = next(store.batches(1, resize={"image": (45, 45)}))["image"]
    assert abs(found[..., 0] - resized(store["image"][0], 45, 45).astype(int)).max() <= 6


def test_a_mask_that_lacks_its_pictures_turn_is_not_stretched_over_it():
    (exif := Image.Exif())[274] = 6
    put("in/a.jpg", encode(pixels(), "JPEG", exif=exif))
    mask, sizes = pixels(channels=1), {"image": (8, 8), "mask": (8, 8)}
    put("masks/a.png", encode(mask))
    h5pack.convert("in", "out.h5", attach={"mask": "masks"})
    with pytest.raises(h5pack.DataError, match="'mask' is a quarter turn from 'image' in row 0"):
        next(h5pack.open("out.h5").batches(1, resize=sizes))
    put("masks/a.png", encode(np.rot90(mask, -1)))
    h5pack.convert("in", "turned.h5", attach={"mask": "masks"})
    assert next(h5pack.open("turned.h5").batches(1, resize=sizes))["mask"].shape == (1, 8, 8, 1)


def test_rows_of_differing_shapes_come_as_a_list_or_padded(store, arrays):
    same(next(store.batches(4))["image"], arrays[:4])
    batch = next(store.batches(4, pad=7))
    assert batch["image"].shape == (4, 23, 30, 3) and (batch["image"][0, 20:] == 7).all()
    same([row[:h, :w] for row, (h, w) in zip(batch["image"], batch["image.length"], strict=True)], arrays[:4])


def test_sound_is_cropped_and_padded():
    for n, frames in enumerate([50, 200, 300]):
        put(f"calls/{n}.wav", sound(tone(frames)))
    h5pack.convert("calls", "out.h5")
    store = h5pack.open("out.h5")
    with pytest.raises(h5pack.UsageError, match=r"row 0 has only \(50, 1\); pad="):
        next(store.batches(3, crop={"audio": 100}))
    batch = next(store.batches(3, crop={"audio": 100}, pad=0.5))
    assert batch["audio.length"].tolist() == [50, 100, 100] and (batch["audio"][0, 50:] == 0.5).all()
    same(batch["audio"][1:], [store["audio"][1][50:150], store["audio"][2][100:200]])
    assert next(store.batches(1, crop={"audio": 100}, pad=0))["audio"].shape == (1, 100, 1)


def test_a_mask_is_cropped_with_its_image_and_gains_no_values():
    for n in range(8):
        mask = pixels(20 + n, 30, 1, n) % 2 * 200
        put(f"in/{n}.png", encode(mask.repeat(3, axis=2)))
        put(f"masks/{n}.png", encode(mask))
    h5pack.convert("in", "out.h5", attach={"mask": "masks"})
    store, crop = h5pack.open("out.h5"), {"image": 9, "mask": 9}
    options = {"shuffle": True, "epoch": 0, "crop": crop, "resize": {"image": 13, "mask": 13}}
    batch = next(store.batches(8, **options))
    assert np.unique(batch["mask"]).tolist() == [0, 200] and len(np.unique(batch["image"])) > 2
    for nearest in ([], ["image", "mask"]):
        batch = next(store.batches(8, **options, nearest=nearest))
        same(batch["image"][..., :1], batch["mask"])
    with pytest.raises(h5pack.UsageError, match="give both the same resize="):
        next(store.batches(8, crop=crop, resize={"image": 13}))


def test_crops_of_arrays_take_every_place_and_stay_in_step():
    small = np.tile(np.arange(30).reshape(5, 6), (400, 1, 1))
    store = written(small=small, large=small.repeat(2, axis=1).repeat(2, axis=2), line=small[:, 0])
    crop = {"small": (3, 3), "large": (6, 6), "line": 4}
    first, second = (next(store.batches(400, shuffle=True, epoch=epoch, crop=crop)) for epoch in (0, 1))
    assert len(np.unique(first["small"][:, 0, 0])) == 3 * 4
    same(first["large"][:, ::2, ::2], first["small"])
    assert (first["small"] != second["small"]).any() and first["line"].shape == (400, 4)
    same(next(store.batches(2, crop={"small": (None, 2)}))["small"], small[:2, :, 2:4])


@pytest.mark.parametrize("factor", [1, 2])
def test_crops_stay_in_step_wherever_the_channels_are(factor):
    mask = np.tile(np.arange(210).reshape(5, 6, 7), (40, 1, 1, 1))
    scan = mask.repeat(factor, axis=1).repeat(factor, axis=2).repeat(factor, axis=3)
    store, sides = written(first=scan[:, None], last=scan[..., None], mask=mask), (3 * factor,) * 3
    crop = {"first": (None, *sides), "last": (*sides, None), "mask": (3, 3, 3)}
    batch = next(store.batches(40, shuffle=True, epoch=0, crop=crop))
    same(batch["first"][:, 0], batch["last"][..., 0])
    same(batch["first"][:, 0, ::factor, ::factor, ::factor], batch["mask"])
    assert len(np.unique(batch["mask"][:, 0, 0, 0])) > 10


def test_crops_stay_in_step_on_the_axes_that_both_cut():
    clip = np.tile(np.arange(210).reshape(5, 6, 7), (40, 1, 1, 1))
    store = written(clip=clip, frames=clip, times=clip[:, :, 0, 0] // 42)
    crop = {"clip": (2, 3, 3), "frames": (None, 3, 3), "times": 2}
    batch = next(store.batches(40, shuffle=True, epoch=0, crop=crop))
    same(batch["clip"], batch["frames"][np.arange(40)[:, None], batch["times"]])


def test_a_mask_of_another_size_than_its_volume_is_not_cropped():
    store = written(scan=np.zeros((2, 1, 5, 6, 7)), mask=np.zeros((2, 7, 6, 5)))
    with pytest.raises(h5pack.UsageError, match=r"\(5, 6, 7\) and .* \(7, 6, 5\); store them at one size"):
        next(store.batches(2, crop={"scan": (None, 3, 3, 3), "mask": (3, 3, 3)}))


def test_arrays_are_resized():
    depth, labels = pixels(8, 10, 1)[..., 0].astype(np.float32), pixels(8, 10, 1)[..., 0] % 2 * 9
    batch = next(written(d=depth[None], n=labels[None]).batches(1, resize={"d": 4, "n": (4, 5)}))
    same([batch["d"][0], batch["n"][0]], [resized(depth, 4, 5), labels[1::2, 1::2]])


def test_the_steps_of_a_window_share_their_crop():
    for n in range(6):
        put(f"in/{n}.png", encode(pixels()))
    h5pack.convert("in", "out.h5")
    clips = h5pack.open("out.h5").windows(3, stride=1, across_sources=True)
    batch = next(clips.batches(4, shuffle=True, epoch=0, crop={"image": 5}))["image"]
    assert batch.shape == (4, 3, 5, 5, 3) and (batch == batch[:, :1]).all() and (batch != batch[0]).any()


def outcomes(batches):
    return sorted(
        (int(row), float(luck), np.asarray(image).tobytes())
        for batch, rows in batches
        for row, luck, image in zip(rows, batch["luck"], batch["image"], strict=True)
    )


@pytest.mark.parametrize(
    "order",
    [{"shuffle": True}, {"shuffle": "blocks"}, {"shuffle": True, "balance": "y", "bucket": "image"}],
    ids=str,
)
def test_sizes_ranks_and_resuming_change_nothing(store, order):
    options = {**CROP, **order, "augment": flip, "with_index": True, "epoch": 3}
    expected = outcomes(store.batches(4, **options))
    assert len({luck for _, luck, _ in expected}) == 23
    assert (
        outcomes(each for n in range(3) for each in store.batches(2, rank=n, world_size=3, **options))
        == expected
    )
    assert (
        outcomes([next(store.batches(4, **options)), *store.batches(4, start_batch=1, **options)]) == expected
    )
    assert outcomes(store.batches(4, **options | {"epoch": 4})) != expected


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_the_loader_gives_the_same_with_workers_and_after_resuming(store):
    torch = pytest.importorskip("torch")
    options = {**CROP, "shuffle": True, "augment": flip, "with_index": True}
    expected = outcomes(store.batches(4, epoch=0, **options))
    context = multiprocessing.get_context(QUICKEST_START)
    loader = h5pack.torch.loader(store, 4, num_workers=2, multiprocessing_context=context, **options)
    assert outcomes(loader) == expected
    first, second = h5pack.torch.loader(store, 4, **options), h5pack.torch.loader(store, 7, **options)
    begun = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert outcomes([begun, *second]) == expected
    flipped = next(iter(h5pack.torch.loader(store, 4, augment=flip, dtype=torch.float32)))["image"]
    assert [each.dtype for each in flipped] == [torch.float32] * 4


def test_augment_may_change_rows_in_place_and_choose_the_fields():
    store = written(x=np.ones((6, 2)), tokens=[np.arange(2)] * 6, name=np.array(list("abcdef")))

    def double(row, rng):
        row["x"] *= 2
        return {"x": row["x"], "tokens": row["tokens"], "upper": row["name"].upper()}

    batch = next(store.windows(2, stride=1, last=["tokens", "name"]).batches(3, augment=double))
    assert (
        (batch["x"] == 2).all()
        and batch["upper"].tolist() == list("BCD")
        and list(batch) == ["x", "tokens", "upper"]
    )
    assert isinstance(batch["tokens"], list)
    with pytest.raises(ZeroDivisionError):
        next(store.batches(3, augment=lambda row, rng: 1 / 0))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"crop": 224}, "takes a dict"),
        ({"crop": {"photo": 2}}, "the fields are 'image', 'y'"),
        ({"crop": {"y": 2}}, "does not fit 'y'"),
        ({"crop": {"image": (99, 99)}}, "row 0 has only"),
        ({"resize": {"image": (1, 2, 3)}}, "does not fit 'image'"),
        ({"resize": {"image": 0}}, "at least 1"),
        ({"nearest": ["mask"]}, "nearest= names 'mask'"),
        ({"augment": lambda row, rng: None}, "must return a dict"),
    ],
)
def test_mistakes_are_named(store, options, message):
    with pytest.raises(h5pack.UsageError, match=message):
        next(store.batches(4, **options))


def test_a_store_on_a_server(store, monkeypatch):
    pytest.importorskip("fsspec")
    stay_on_this_machine(monkeypatch)
    options = {**CROP, "shuffle": True, "epoch": 0}
    with serve() as server, h5pack.open(f"{server.url}/out.h5") as remote:
        same(*([batch["image"] for batch in each.batches(5, **options)] for each in (remote, store)))


def test_images_give_patches_and_mix(store, arrays):
    patches = store.patches((10, 10))
    same(patches["image"][[0, 4]], [arrays[0][:10, :10], arrays[0][10:20, 10:20]])
    assert next(patches.batches(2, resize={"image": 4}))["image"].shape == (2, 4, 4, 3)
    put("owl/0.png", encode(grey := pixels(channels=1)))
    h5pack.convert("owl", "grey.h5", path_field={"y": "(owl)"})
    mixed = h5pack.mix([store, h5pack.open("grey.h5")], shares=[1, 1])
    same([mixed["image"][23], mixed["image"].shapes()[23]], [grey.repeat(3, axis=2), [12, 16, 3]])
    batch = next(mixed.batches(24, shuffle=True, epoch=0, crop={"image": 4}))
    assert len(np.unique(batch["image"][batch["y"] == 2], axis=0)) > 6
    with pytest.raises(h5pack.UsageError, match="whose rows are sequences"):
        store.pack("image", 8)


def test_one_number_crops_the_axes_that_vary_or_else_the_first(store):
    assert next(store.batches(2, crop={"image": 2}))["image"].shape == (2, 2, 2, 3)
    assert next(written(x=np.zeros((3, 5, 7))).batches(2, crop={"x": 2}))["x"].shape == (2, 2, 7)
