"""Rows that differ on every axis, tiles, and reading parts of rows. NumPy gives the right answers."""

import json
import pickle
import runpy
import shutil
import tracemalloc
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5pack
from h5pack.errors import DataError, StoreError, UsageError
from h5pack.reading import augment, boxes
from h5pack.storage.read.chunks import Chunks

SHAPES = {
    "fixed": [(40, 50, 70)] * 3,
    "first": [(40, 50, 70), (33, 50, 70), (65, 50, 70)],
    "two": [(40, 50, 70), (33, 66, 70), (65, 32, 70)],
    "all": [(40, 50, 70), (33, 66, 35), (65, 32, 64)],
}
SMALL = [(2, 3, 4), (3, 3, 4), (2, 1, 4), (1, 2, 5), (2, 2, 2)]


def volumes(shapes, dtype="f4"):
    rng = np.random.default_rng(0)
    return [rng.integers(1, 100, shape).astype(dtype) for shape in shapes]


def save(folder, arrays, first=0):
    Path(folder).mkdir(exist_ok=True)
    for number, array in enumerate(arrays, first):
        np.save(f"{folder}/{number}.npy", array)


def write(rows, path="s.h5", **options):
    ragged = ["volume"] if len({row.shape for row in rows}) > 1 else []
    with h5pack.Writer(path, ragged=ragged, **options) as writer:
        for number, row in enumerate(rows):
            writer.append({"volume": row, "y": number}, source=f"scan{number}")
    return h5pack.open(path)


def assert_rows(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def format_of(path):
    with h5py.File(path) as file:
        return file.attrs["h5pack_format"]


# Converting


@pytest.mark.parametrize("flags", [[], ["--shuffle"], ["--access", "patches", "--compression", "gzip"]])
def test_volumes_and_masks_of_any_shape(cli, flags):
    rows = volumes(SMALL + SHAPES["all"])
    save("volumes", rows)
    save("masks", [row > 50 for row in rows])
    cli("convert", "volumes", "-o", "s.h5", "--ragged", "--attach", "mask=masks/", *flags)
    store = h5pack.open("s.h5")
    rows = [rows[int(Path(source).stem)] for source in store.locate(slice(None)).source]
    assert_rows(store["data"][:], rows)
    assert_rows(store["mask"][[7, 0, 7]], [rows[n] > 50 for n in (7, 0, 7)])
    assert store["data"].shape == (8, None, None, None) and format_of("s.h5") == 2
    assert store["data"].shapes().tolist() == [list(row.shape) for row in rows]
    assert store["data"].lengths().tolist() == list(map(len, rows))
    assert store["data"].stats().max == 99
    assert "float32 (*, *, *)" in cli("info", "s.h5", "--stats").stdout
    cli("verify", "s.h5", "--sources")
    assert "group=" not in cli("doctor", "s.h5", code=None).stdout


@pytest.mark.parametrize(("kind", "varying", "needed"), [("first", 1, 1), ("two", 2, 2), ("all", 3, 2)])
def test_only_the_axes_that_must_vary_do(cli, kind, varying, needed):
    save("volumes", volumes(SHAPES[kind]))
    cli("convert", "volumes", "-o", "s.h5", "--ragged", "--access", "patches")
    assert h5pack.open("s.h5")["data"].shape == (3, *[None] * varying, *(50, 70)[varying - 1 :])
    assert format_of("s.h5") == needed
    assert "patches access" in cli("info", "s.h5").stdout
    with h5py.File("s.h5") as file:  # h5pack 1 knows no other
        assert json.loads(file["_h5pack/manifest"][:].tobytes())["tuning"]["access"] == "random"


def test_other_shapes_are_refused_with_advice(cli):
    save("volumes", volumes([(2, 3, 4), (2, 4, 4)]))
    assert "--ragged lets shapes differ" in cli("convert", "volumes", "-o", "s.h5", "--stack", code=1).stderr
    save("volumes", volumes([(2, 3)]), 2)
    error = cli("convert", "volumes", "-o", "s.h5", "--ragged", code=1).stderr
    assert "2.npy" in error and "--ragged" not in error


def test_transforms_and_pickles_give_and_get_rows_of_any_shape(cli):
    rows = volumes(SMALL)
    Path("a.pkl").write_bytes(pickle.dumps({"volume": rows, "y": list(range(5))}))
    Path("t.py").write_text("def turn(fields, path):\n    return {'t': [v.T for v in fields['volume']]}\n")
    cli("convert", "a.pkl", "-o", "a.h5")
    assert_rows(h5pack.open("a.h5")["volume"][:], rows)
    cli("convert", "a.pkl", "-o", "t.h5", "--transform", "t.py:turn")
    assert_rows(h5pack.open("t.h5")["t"][:], [row.T for row in rows])
    save("volumes", volumes([(4, 4, 4)] * 3))
    Path("t.py").write_text("def cut(fields, path):\n    return {'v': fields['data'][:, int(path[-5]) :]}\n")
    cli("convert", "volumes", "-o", "c.h5", "--ragged", "--transform", "t.py:cut")
    assert h5pack.open("c.h5")["v"].shapes().tolist() == [[4, 4, 4], [4, 3, 4], [4, 2, 4]]


@pytest.mark.parametrize("access", ["random", "patches"])
def test_a_writer_lets_more_axes_vary_as_rows_need(access):
    rows = volumes([*SHAPES["first"], *SHAPES["two"], (0, 3, 70), *SHAPES["all"]])
    write(rows[:5], access=access, compression="blosc").close()
    with h5pack.Writer("s.h5", append=True, ragged=["volume"]) as writer:
        writer.extend({"volume": rows[5:], "y": range(5, 10)})
        with pytest.raises(DataError, match="has rows of"):
            writer.append({"volume": np.zeros((2, 2), "f4"), "y": 0})
    assert_rows(h5pack.open("s.h5")["volume"][:], rows)


def test_a_store_grows(cli):
    rows = volumes([*SMALL, (4, 1, 1)])
    save("volumes", rows[:2])
    flags = "-o", "s.h5", "--ragged", "--access", "patches"
    cli("convert", "volumes", *flags)
    save("more", rows[2:3])
    assert "which axes vary" in cli("convert", "more", *flags, "--append", code=1).stderr
    save("volumes", rows[2:5], 2)
    cli("convert", "volumes", *flags, "--sync")
    save("more", rows[5:])
    cli("convert", "more", *flags, "--append")
    assert_rows(h5pack.open("s.h5")["data"][:], rows)


def test_attaching_such_a_field_makes_the_format_2(cli):
    masks = volumes(SMALL, "u1")
    save("volumes", volumes([(2, 2)] * 5))
    save("masks", masks)
    cli("convert", "volumes", "-o", "s.h5", "--ragged", "--access", "patches")
    assert format_of("s.h5") == 1
    cli("attach", "s.h5", "mask=masks/")
    h5pack.attach("s.h5", {"again": masks})
    h5pack.attach("s.h5", {"some": masks[2:4]}, rows=[4, 1])
    store = h5pack.open("s.h5")
    assert_rows(store["mask"][:] + store["again"][:], masks * 2)
    assert [row.shape for row in store["some"][:2]] == [(0, 0, 0), masks[3].shape]
    assert format_of("s.h5") == 2


def test_stores_are_opened_merged_and_converted_together(cli):
    parts = [volumes(SHAPES[kind]) for kind in ("first", "all", "two")]
    for number, part in enumerate(parts):
        save(f"v{number}", part)
        cli("convert", f"v{number}", "-o", f"p{number}.h5", "--ragged", "--access", "patches")
    rows = [row for part in parts for row in part]
    cli("merge", "p0.h5", "p1.h5", "p2.h5", "-o", "merged.h5")
    cli("convert", "p?.h5", "-o", "converted.h5")
    for path in ("p?.h5", "merged.h5", "converted.h5"):
        field = h5pack.open(path)["data"]
        assert_rows(field[::-1], rows[::-1])
        assert_rows(field[:, 5:30, 7, -20:], [row[5:30, 7, -20:] for row in rows])


def test_cat_and_export_give_nested_lists(cli):
    rows = volumes([(2, 3, 2), (1, 1, 2), (3, 2, 2)], "i2")
    store = write(rows)
    assert cli("cat", "s.h5").stdout.splitlines()[2].replace(" ", "") == f'"{rows[1].tolist()}",1'.replace(
        " ", ""
    )
    assert store.to_arrow()["volume"].to_pylist() == [row.tolist() for row in rows]
    assert_rows(store.to_pandas()["volume"], rows)
    for name in ("s.parquet", "s.arrow"):
        cli("export", "s.h5", "-o", name)
        cli("convert", name, "-o", "back.h5", "--overwrite")
        with h5pack.open("back.h5") as back:
            assert back["volume"].shape == (3, None, None, 2)
            assert_rows(back["volume"][:], rows)


def test_shapes_that_do_not_fit_the_values_are_damage(cli):
    write(volumes(SMALL)).close()
    with h5py.File("s.h5", "r+") as file:
        file["volume/shapes"][1, 0] = 9
    with pytest.raises(StoreError, match="rows 1 to 1: their shapes"):
        h5pack.open("s.h5")["volume"][:]
    assert "shapes" in cli("verify", "s.h5", code=1).stdout


def test_attach_says_how_to_add_files_that_are_each_a_row(cli):
    rows = volumes(SMALL)
    with h5pack.Writer("s.h5") as writer:
        writer.extend({"y": np.arange(len(rows))})
    Path("in").mkdir()
    for number, row in enumerate(rows):
        np.save(f"in/{number}.npy", row)
    assert "first, and attach that store" in cli("attach", "s.h5", "volume=in", code=1).stderr
    h5pack.convert("in", "in.h5", ragged=True)
    h5pack.attach("s.h5", {"volume": "in.h5"})
    assert_rows(h5pack.open("s.h5")["volume"][:], rows)


def test_the_kept_store_in_format_2(cli):
    data = Path(__file__).parent.parent / "data"
    rows = runpy.run_path(data / "make_format2.py")["ROWS"]
    shutil.copy(data / "format2.h5", "s.h5")
    cli("verify", "s.h5")
    for group in ("random", "patches"):
        with h5pack.Writer("s.h5", group=group, append=True) as writer:
            writer.extend(rows)
        with h5pack.open("s.h5", group=group) as store:
            for name, own in rows.items():
                assert_rows(store[name][:], own * 2)


def test_the_kept_store_of_images_sound_and_bfloat16(cli):
    pytest.importorskip("PIL")
    pytest.importorskip("soundfile")
    data = Path(__file__).parent.parent / "data"
    made = runpy.run_path(data / "make_format2_media.py")
    shutil.copy(data / "format2-media.h5", "s.h5")
    cli("verify", "s.h5")
    with h5pack.Writer("s.h5", append=True, dtype=made["TYPES"]) as writer:
        writer.extend(made["given"]())
    with h5pack.open("s.h5") as store:
        assert (store["image"].mode, store["audio"].rate) == ("RGB", 8000)
        for name, own in made["ROWS"].items():
            assert_rows(list(store[name][:]), own * 2)
    with h5py.File("s.h5") as file:
        assert file["vector"].id.get_type().get_size() == 2


# Batches


def test_batches_are_lists_or_padded_on_every_axis():
    rows = volumes(SMALL)
    store = write(rows)
    for options in ({"shuffle": True}, {"shuffle": "blocks"}, {"bucket": "volume"}):
        for batch in store.batches(2, epoch=0, **options):
            assert_rows(batch["volume"], [rows[n] for n in batch["y"]])
    for batch in store.batches(2, pad=-1):
        own = [rows[n] for n in batch["y"]]
        assert batch["volume.length"].tolist() == [list(row.shape) for row in own]
        most = batch["volume.length"].max(axis=0)
        padded = [np.pad(row, [(0, n) for n in most - row.shape], constant_values=-1) for row in own]
        assert_rows(batch["volume"], padded)


# Slices


def random_index(rng, shape):
    def one(length):
        low, high = sorted(rng.integers(-length - 2, length + 2, 2).tolist())
        place = int(rng.integers(-length, length))
        return [slice(low, high), slice(None), slice(high, low, -3), slice(low, None, 2), place, [place, 1]][
            rng.integers(6)
        ]

    index = tuple(map(one, shape))
    return [index, index, index[:1], index[:2], (..., index[2]), (index[0], ..., index[2]), (None, *index)][
        rng.integers(7)
    ]


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("access", ["random", "patches"])
@pytest.mark.parametrize("compression", ["none", "blosc"])
def test_slices_agree_with_numpy(kind, access, compression):
    rows, rng = volumes(SHAPES[kind]), np.random.default_rng(1)
    field = write(rows, access=access, compression=compression)["volume"]
    for _ in range(25):
        index = random_index(rng, (33, 32, 35))
        for first in (1, [2, 0], slice(1, None)):
            if kind == "fixed":
                assert_rows([field[(first, *index)]], [np.array(rows)[(first, *index)]])
            elif first == 1:
                assert_rows([field[(1, *index)]], [rows[1][index]])
            else:
                assert_rows(field[(first, *index)], [rows[n][index] for n in np.arange(3)[first]])
    for index in ((0, 40), (0, 0, 0, 0, 0), (3, 0)):
        with pytest.raises(IndexError):
            field[index]


@pytest.mark.parametrize(
    "shapes", [[(128, 128, 128)], [(128, 128, 128), (40, 128, 128)], [(128,) * 3, (99,) * 3]]
)
def test_a_slice_reads_only_its_tiles(shapes, monkeypatch):
    rows, plan, touched = volumes(shapes, "u2"), Chunks.plan, {}

    def counted(self, fragments):
        copies = plan(self, fragments)
        touched.update({(self, chunk): size for chunk, size in copies[["chunk", "chunk_size"]].tolist()})
        return copies

    field = write(rows, access="patches", compression="blosc")["volume"]
    monkeypatch.setattr(Chunks, "plan", counted)
    assert_rows([field[0, 32:64, 40:60, 0:64]], [rows[0][32:64, 40:60, 0:64]])
    assert 0 < sum(touched.values()) < rows[0].nbytes / 16


def test_a_slice_of_an_untiled_row_does_not_copy_the_row():
    field = write([np.ones((256, 256, 256), "u1")])["volume"]
    tracemalloc.start()
    patch, peak = field[0, 16:32, 16:32, 16:32], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert patch.sum() == 16**3 and peak < 1e6


@pytest.mark.parametrize("kind", ["fixed", "first", "all"])
@pytest.mark.parametrize("compression", ["none", "blosc"])
def test_a_slice_checks_what_it_touches(kind, compression):
    rows = volumes(SHAPES[kind])
    write(rows, access="patches", compression=compression).close()
    with h5py.File("s.h5") as file:
        chunk = file["volume" if kind == "fixed" else "volume/values"].id.get_chunk_info(0)
    data = bytearray(Path("s.h5").read_bytes())
    data[chunk.byte_offset + chunk.size // 2] ^= 1
    Path("s.h5").write_bytes(data)
    field = h5pack.open("s.h5")["volume"]
    assert_rows([field[0, :8, :8, -8:]], [rows[0][:8, :8, -8:]])
    with pytest.raises(StoreError, match=r"rows 0 to 0: .*checksum"):
        field[0, :8, :8, :8]


# Patches


def all_patches(rows, size, stride):
    for number, row in enumerate(rows):
        axes = ([*range(0, n - side, stride), n - side] for n, side in zip(row.shape, size, strict=False))
        for corner in product(*axes):
            yield number, corner, row[tuple(slice(c, c + side) for c, side in zip(corner, size, strict=True))]


def assert_patches(view, name, rows, size, stride):
    _, corners, patches = zip(*all_patches(rows, size, stride), strict=True)
    assert view[name].shape == (len(patches), *patches[0].shape)
    for batch, index in view.batches(16, shuffle=True, epoch=0, with_index=True):
        assert_rows(batch[name], [patches[n] for n in index])
        assert batch["corner"].tolist() == [list(corners[n]) for n in index]


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("whole_rows", [False, True])
def test_patches_cover_each_row(kind, whole_rows, monkeypatch):
    if whole_rows:
        monkeypatch.setattr(boxes, "_MIN_ROW_BYTES", 1 << 40)
    rows = volumes(SHAPES[kind])
    store = write(rows, access="patches", compression="blosc")
    view = pickle.loads(pickle.dumps(store.patches((32, 20, 30), stride=17)))
    assert_patches(view, "volume", rows, (32, 20, 30), 17)
    numbers, _, patches = zip(*all_patches(rows, (32, 20, 30), 17), strict=True)
    assert view["y"][:].tolist() == list(numbers)
    assert_rows(view["volume"][-2:, 3:9, 1], [patch[3:9, 1] for patch in patches[-2:]])
    assert_patches(store.select([2, 0]).patches((30,) * 3), "volume", [rows[2], rows[0]], (30,) * 3, 30)


def test_patches_are_a_view_like_any_other():
    view = write(volumes(SHAPES["all"])).patches((32, 32, 32))
    assert view.sources == ["scan0", "scan1", "scan2"] and view.locate(-1).source == "scan2"
    assert "patches of (32, 32, 32)" in repr(view) and len(view[:0]["volume"]) == 0
    train, valid = view.split(0.6, 0.4, by="source")
    assert not set(train["y"][:]) & set(valid["y"][:]) and len(train) + len(valid) == len(view)
    with pytest.raises(UsageError, match="leak"):
        view.split(0.5, 0.5)
    assert_rows(view.windows(2, stride=2)[1]["volume"], view["volume"][2:4])
    h5pack.convert(valid, "valid.h5")
    assert_rows(h5pack.open("valid.h5")["volume"][:], valid["volume"][:])


def test_a_mix_is_sliced_and_holds_patches():
    first, second = volumes(SHAPES["all"]), volumes(SHAPES["first"], "u1")
    stores = [write(first), write(second, "t.h5")]
    field = h5pack.mix(stores)["volume"]
    rows = [row.astype("f4") for row in first + second]
    assert field.shapes().tolist() == [list(row.shape) for row in rows]
    assert_rows(field[[4, 0], 3:9, 2], [rows[4][3:9, 2], rows[0][3:9, 2]])
    mixed = h5pack.mix([store.patches((32, 32, 32)) for store in stores])
    assert_rows(mixed["volume"][[0, -1], :4], [rows[0][:4, :32, :32], rows[-1][-32:-28, -32:, -32:]])
    with pytest.raises(UsageError, match="pack"):
        stores[0].pack("volume", 8)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(
    "options",
    [
        {"crop": {"volume": (32, 20, 30)}, "shuffle": True},
        {"crop": {"volume": (32, 20, 30)}, "shuffle": "blocks"},
        {"crop": {"volume": (None, 9)}},
        {"crop": {"volume": (36, 60, 8)}, "shuffle": True, "pad": 0},
    ],
)
def test_a_crop_that_is_read_alone_is_that_of_the_whole_row(kind, options, monkeypatch):
    if "pad" in options and kind == "fixed":
        options = {"crop": {"volume": (40, 50, 70)}}
    store, found = write(volumes(SHAPES[kind]), access="patches"), []
    for least in (1 << 40, 0):
        monkeypatch.setattr(augment, "_BOXED_BYTES", least)
        found.append([row for batch in store.batches(2, epoch=1, **options) for row in batch["volume"]])
    assert len(found[0]) == 3
    assert_rows(*found)


def test_a_crop_does_not_copy_its_volume():
    with h5py.File("f.h5", "w") as file:
        for number, side in enumerate((256, 250)):
            file[f"case{number}/ct"] = np.ones((side, side, side), "u1")
    store = h5pack.open("f.h5", group="*", stack=True)
    tracemalloc.start()
    [batch] = store.batches(2, crop={"ct": (16, 16, 16)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["ct"].sum() == 2 * 16**3 and peak < 4e6


def test_patches_of_channels_that_come_first():
    masks = volumes(SHAPES["all"], "u1")
    with h5pack.Writer("s.h5", ragged=["volume", "mask"], access="patches") as writer:
        writer.extend({"volume": [np.stack([mask, mask + 1]) for mask in masks], "mask": masks})
    view = h5pack.open("s.h5").patches({"volume": (None, 32, 32, 32), "mask": (32, 32, 32)})
    assert_patches(view, "mask", masks, (32, 32, 32), 32)
    assert_rows(view["volume"][:][:, 1], view["mask"][:] + 1)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        ((34, 8, 8), {}, r"measures \(33, 66, 35\) in row 1 \(scan1\)"),
        ((8, 8), {}, "differ on axis 2"),
        ((8, 8, 8, 8), {}, "--stack or --ragged"),
        ((8, 0, 8), {}, "at least 1"),
        (8, {}, "a side for each axis"),
        ((8, 8, 8), {"stride": (1, 2)}, "stride= takes"),
        ((8, 8, 8), {"fields": "z"}, "no field"),
    ],
)
def test_patches_that_cannot_be_cut_are_refused(size, options, message):
    with pytest.raises(UsageError, match=message):
        write(volumes(SHAPES["all"])).patches(size, **options)


@pytest.mark.parametrize("kind", ["fixed", "all"])
@pytest.mark.parametrize(
    "layout", [{}, {"chunks": (9, 16, 30), "compression": "gzip"}, {"compression": "lzf"}]
)
def test_another_programs_file_with_a_group_for_each_volume(kind, layout):
    rows = volumes(SHAPES[kind])
    with h5py.File("f.h5", "w") as file:
        for number, row in enumerate(rows):
            file.create_dataset(f"case{number}/ct", data=row.astype(">f4"), **layout)
            file.create_dataset(f"case{number}/mask", data=row > 50, **layout)
    with pytest.raises(h5pack.H5packError, match="stack=True"):
        h5pack.open("f.h5", group="case*").patches((32, 32, 32))
    store = h5pack.open("f.h5", group="case*", stack=True)
    assert_rows(store["ct"][[2, 0, 2]], [rows[2], rows[0], rows[2]])
    assert store["ct"].shapes().tolist() == [list(row.shape) for row in rows]
    view = store.patches((32, 32, 32), stride=20)
    assert_patches(view, "ct", rows, (32, 32, 32), 20)
    assert_rows(view["mask"][:], view["ct"][:] > 50)


@pytest.mark.parametrize("layout", [{"chunks": (30, 2, 40)}, {"compression": "lzf"}])
def test_slices_of_rows_along_another_axis(layout):
    [array] = volumes([(150, 5, 130)])
    with h5py.File("f.h5", "w") as file:
        file.create_dataset("x", data=array, **layout)
    field = h5pack.open("f.h5", axis=1)["x"]
    assert_rows(field[1:4, 20:90, 35:45], np.moveaxis(array, 1, 0)[1:4, 20:90, 35:45])
