"""Images and sound as sources, and their fields under every command."""

import io
import json
import os
import shutil
import struct
import sys
import tarfile
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pictures import (
    Image,
    as_image,
    by_pillow,
    encode,
    palette,
    photos,
    pixels,
    put,
    same,
    sound,
    soundfile,
    tone,
)
from shell import WINDOWS, values, write

import h5pack
from h5pack.ingest.compare import compare_sources
from h5pack.ingest.stages import named_files
from h5pack.reading import media

pytestmark = pytest.mark.filterwarnings("ignore::h5pack.H5packWarning")
CLASSES = {"path_field": {"y": "photos/([^/]+)/"}}


def convert(sources="in", **flags):
    return h5pack.convert(sources, "out.h5", **flags)


def folder(*files, ending="png"):
    for number, data in enumerate(files):
        put(f"in/{number}.{ending}", data)


def test_class_folders_need_no_flag(cli):
    arrays = photos()
    put("photos/cat/Thumbs.db", b"\xd0\xcf\x11\xe0" + bytes(60))
    assert (
        "passed over"
        not in cli("convert", "photos", "-o", "out.h5", "--path-field", "y=photos/([^/]+)/").stderr
    )
    with h5pack.open("out.h5") as store:
        image = store["image"]
        assert (store.fields, image.shape, image.mode) == (["image", "y"], (12, None, None, 3), "RGB")
        same(image[:], arrays)
        same([row["image"] for row in store], arrays)
        same([image[7], image[7, 2:5, 1]], [arrays[7], arrays[7][2:5, 1]])
        assert image[7].flags.writeable
        assert image.encoded[7] == image.encoded[[7]][0] == Path("photos/dog/7.png").read_bytes()
        assert image.shapes().tolist() == [list(array.shape) for array in arrays]
        assert store.select([3, 1])["image"].lengths().tolist() == [23, 21]
        every = np.concatenate([array.reshape(-1, 3) for array in arrays])
        np.testing.assert_allclose(image.stats().std, every.std(axis=0))
        same(store.to_pandas()["image"], arrays)
    assert cli("cat", "out.h5", "--rows", ":1").stdout == "image,y\n<image 20x30x3>,cat\n"
    info = json.loads(cli("info", "out.h5", "--json", "--stats").stdout)
    assert "RGB image uint8 (*, *, 3)" in json.dumps(info) and f'"count": {every.size}' in json.dumps(info)
    cli("verify", "out.h5", "--sources")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "AVIF"])
@pytest.mark.parametrize("count", [1, 9])
def test_each_format_gives_pillows_pixels(format, count):
    files = [encode(pixels(seed=n), format) for n in range(count)]
    folder(*files, ending=format)
    convert()
    same(values("out.h5", "image"), list(map(by_pillow, files)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_images_are_upright(format):
    from PIL import ImageOps

    files = []
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        files.append(encode(pixels(), format, exif=exif))
    folder(*files, ending=format)
    convert()
    expected = [np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) for data in files]
    same(values("out.h5", "image"), expected)
    assert h5pack.open("out.h5")["image"].shapes().tolist() == [[12, 16, 3]] * 4 + [[16, 12, 3]] * 4


@pytest.mark.parametrize("repeats", [1, 5])
@pytest.mark.parametrize(
    "modes, mode",
    [
        ("L L", "L"),
        ("1 L", "L"),
        ("L RGB", "RGB"),
        ("CMYK", "RGB"),
        ("RGBA RGB", "RGB"),
        ("LA RGBA", "RGBA"),
        ("LA L", "L"),
        ("P P", "P"),
        ("P L", "RGB"),
        ("RGBA P", "RGB"),
    ],
)
def test_a_field_has_the_richest_mode(modes, mode, repeats):
    images = [as_image(pixels(channels=4)).convert(own) for own in modes.split() for _ in range(repeats)]
    files = [encode(image, "TIFF") for image in images]
    folder(*files, ending="tif")
    convert()
    assert h5pack.open("out.h5")["image"].mode == mode
    same(values("out.h5", "image"), [by_pillow(data, mode) for data in files])


def test_rgb_gives_the_colours_of_a_palette():
    folder(data := encode(palette(pixels(channels=1)), "GIF"), ending="gif")
    convert(dtype={"image": "rgb"})
    same(values("out.h5", "image"), [by_pillow(data, "RGB")])


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bits_are_kept(channels):
    deep, plain = pixels(channels=channels, dtype=np.uint16), pixels(channels=channels)
    folder(encode(plain), imagecodecs.png_encode(deep.squeeze()))
    if channels != 2:
        put("in/2.tif", imagecodecs.tiff_encode(deep.squeeze(), photometric="rgb" if channels > 1 else None))
    convert()
    same(values("out.h5", "image"), [plain.astype(np.uint16), deep, deep][: 2 + (channels != 2)])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("most", [20, 1023, 65535])
def test_netpbm_values_are_not_scaled(channels, most):
    array = (pixels(channels=channels, dtype=np.uint16) % most).astype(np.min_scalar_type(most))
    header = f"P{5 + channels // 3}\n16 12\n{most}\n".encode()
    folder(header + array.astype(array.dtype.newbyteorder(">")).tobytes(), ending="ppm")
    convert()
    same(values("out.h5", "image"), [array])


@pytest.mark.parametrize(("channels", "most"), [(1, 15), (1, 4095), (3, 100), (3, 65535)])
def test_netpbm_values_in_text_are_not_scaled(channels, most):
    array = np.linspace(0, most, 6 * channels).astype(np.min_scalar_type(most)).reshape(2, 3, channels)
    text = f"P{2 + channels // 3} 3 2 {most}\n# 7 is no value\n" + " ".join(map(str, array.flat))
    put("in/0.ppm", text.encode())
    h5pack.convert("in", "out.h5")
    same(h5pack.open("out.h5")["image"][0], array)
    put("cut.ppm", text.rpartition(" ")[0].encode())
    with pytest.raises(h5pack.DataError, match="cut off or damaged"):
        h5pack.convert("cut.ppm", "cut.h5")


@pytest.mark.parametrize("stored", ["<i1", "<i2", ">i2", "<i4", ">i4", "<u2", ">u2", "<u4", "<f4", ">f4"])
def test_a_tiff_keeps_its_type(stored):
    order, dtype = stored[0], stored[1:]
    limits = (np.finfo if dtype == "f4" else np.iinfo)(dtype)
    array = np.array([[limits.min, 1, 2], [3, 4, limits.max]], dtype)
    put("in/0.tif", imagecodecs.tiff_encode(array.copy(), byteorder=order, compression="deflate"))
    h5pack.convert("in", "out.h5")
    row = h5pack.open("out.h5")["image"][0]
    assert row.dtype == dtype and row[..., 0].tolist() == array.tolist()


def test_a_tiff_keeps_a_fourth_band_that_is_not_alpha():
    array = pixels(5, 6, 4)
    put("in/0.tif", imagecodecs.tiff_encode(array, photometric="rgb", extrasample=0))
    h5pack.convert("in", "out.h5")
    same(h5pack.open("out.h5")["image"][0], array)


@pytest.mark.parametrize("array", [np.ones((5, 6)), np.ones((5, 6, 5), np.uint8)])
def test_a_tiff_that_is_no_picture_is_refused(array):
    put("in/0.tif", imagecodecs.tiff_encode(array, photometric="rgb" if array.ndim == 3 else None))
    with pytest.raises(h5pack.DataError, match=r"save its pixels as a \.npy file"):
        h5pack.convert("in", "out.h5")


@pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="this Pillow reads no AVIF")
@pytest.mark.parametrize("bits", [10, 12])
def test_a_deep_avif_keeps_its_bits(bits):
    array = pixels(8, 10, 3).astype(np.uint16) << (bits - 8) | 1
    put("in/0.avif", imagecodecs.avif_encode(array, level=100, bitspersample=bits))
    h5pack.convert("in", "out.h5")
    same(h5pack.open("out.h5")["image"][0], array)


def test_a_jpeg_may_have_previews_or_a_video_after_its_end():
    photo = encode(pixels(), "JPEG")
    folder(
        photo + b"a video",
        encode(pixels(), "MPO", save_all=True, append_images=[as_image(pixels(4))]),
        ending="jpg",
    )
    convert()
    same(values("out.h5", "image"), [by_pillow(photo)] * 2)


def damaged_files():
    images = {
        ending: encode(pixels(64, 64), ending) for ending in ("jpeg", "png", "gif", "bmp", "tiff", "webp")
    }
    images["jpg"] = encode(pixels(64, 64), "JPEG", progressive=True)
    sounds = {ending: sound(tone(80_000), ending) for ending in ("wav", "flac", "ogg", "mp3", "aiff", "au")}
    for ending, data in (images | sounds).items():
        yield pytest.param(ending, data, data[: len(data) * 9 // 10], id=f"cut {ending}")
    yield pytest.param("jpg", images["jpg"], b"", id="empty")
    yield pytest.param("jpg", images["jpg"], images["jpeg"][:1500] + bytes(9000), id="zeros")
    yield pytest.param("jpg", images["jpg"], b"Not found", id="text")
    yield pytest.param("png", images["png"], images["png"][:-14] + b"?" + images["png"][-13:], id="checksum")
    frames = encode(pixels(), "GIF", save_all=True, append_images=[as_image(pixels(seed=1))])
    yield pytest.param("gif", images["gif"], frames, id="frames")


@pytest.mark.parametrize("ending, good, bad", list(damaged_files()))
def test_a_bad_file_is_named_when_it_is_converted(ending, good, bad):
    folder(good, good, bad, good, ending=ending)
    with pytest.raises(h5pack.DataError, match=rf"^in/2\.{ending}: .*--on-error skip-row"):
        convert()
    for on_error in ("skip-file", "skip-row"):
        summary = convert(on_error=on_error, overwrite=True)
        assert summary["rows"] == 3


def test_limits_are_checked_before_decoding(monkeypatch):
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + encode(pixels())[24:29]
    folder(encode(pixels())[:12] + header + struct.pack(">I", zlib.crc32(header)) + encode(pixels())[33:])
    with pytest.raises(h5pack.DataError, match=r"in/0\.png: it has more than 80,000,000 pixels"):
        convert()
    flac = bytearray(sound(tone(), "FLAC"))
    flac[22:26] = (media.MAX_SAMPLES + 1).to_bytes(4, "big")
    put("long.flac", flac)
    with pytest.raises(h5pack.DataError, match="more than 250,000,000 samples"):
        convert("long.flac")


def test_pictures_count_only_in_a_folder_without_other_data():
    folder(encode(pixels()), encode(pixels()))
    put("in/jingle.wav", sound(tone()))
    assert convert()["rows"] == convert("in/*", overwrite=True)["rows"] == 2
    write("in/table.csv", "a,b\n1,2\n")
    with pytest.warns(h5pack.H5packWarning, match=r"2 files of the format image, .*\(--format image reads"):
        convert(overwrite=True)
    assert values("out.h5").tolist() == [[1, 2]]
    assert convert(format="image", overwrite=True)["rows"] == 2


@pytest.mark.parametrize("module, ending", [("PIL.Image", "png"), ("soundfile", "wav")])
def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch, module, ending):
    folder(encode(pixels()) if ending == "png" else sound(tone()), ending=ending)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(h5pack.H5packError, match=r"pip install '\.\[media\]'"):
        convert(on_error="skip-file")


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3", "AIFF"])
def test_sound_is_float32_at_one_rate(format):
    files = [sound(tone(3000), format), sound(tone(5000, 2), format)]
    folder(*files, ending=format.lower())
    convert()
    mono, stereo = (soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0] for data in files)
    with h5pack.open("out.h5") as store:
        for found, expected in zip(store["audio"][:], [mono.repeat(2, axis=1), stereo], strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)
        assert (store["audio"].rate, store["audio"].lengths().tolist()) == (16000, [3000, 5000])


@pytest.mark.parametrize("odd", [0, 4])
def test_another_rate_is_bad_data(odd):
    folder(*(sound(tone(), rate=8000 if n == odd else 16000) for n in range(9)), ending="wav")
    with pytest.raises(h5pack.DataError, match=rf"in/{odd or 1}\.wav: it is \d+ Hz .* before are \d+ Hz"):
        convert()
    assert convert(on_error="skip-file")["rows"] == 8


def test_a_wav_from_a_pipe_has_no_size_and_is_whole():
    data = bytearray(sound(tone()))
    data[4:8] = data[40:44] = b"\xff" * 4
    folder(data, ending="wav")
    convert()
    assert len(values("out.h5", "audio")[0]) == 4000


def test_an_archive_of_class_folders():
    arrays = photos()
    convert(shutil.make_archive("all", "gztar", base_dir="photos"), **CLASSES)
    same(values("out.h5", "image"), arrays)


def test_webdataset_samples_are_checked_and_decoded():
    files = [encode(pixels(seed=n), "JPEG") for n in range(4)]
    with tarfile.open("a.tar", "w") as archive:
        for n, image in enumerate(files):
            for ending, data in {
                "jpg": image[: 500 if n == 2 else None],
                "wav": sound(tone()),
                "cls": b"1",
            }.items():
                put(f"s{n}.{ending}", data)
                archive.add(f"s{n}.{ending}")
    with pytest.raises(h5pack.DataError, match=r"'s2\.jpg' cannot be read"):
        convert("a.tar")
    convert("a.tar", on_error="skip-row")
    same(values("out.h5", "jpg"), [by_pillow(files[n]) for n in (0, 1, 3)])
    assert values("out.h5", "wav")[0].shape == (4000, 1)
    convert("a.tar", dtype={"jpg": "uint8"}, overwrite=True)
    assert values("out.h5", "jpg")[0].tobytes() == files[0]


@pytest.mark.parametrize("part", ["", "left."])
def test_webdataset_pictures_in_several_formats_share_a_field(part):
    files = []
    for name, endings in {"a.tar": ["png", "jpeg", "jpeg", "JPEG"], "b.tar": ["png", "webp", "png"]}.items():
        with tarfile.open(name, "w") as archive:
            for ending in endings:
                key = f"s{len(files)}"
                files.append(put(f"{key}.{part}{ending}", encode(pixels(seed=len(files)), ending)))
                archive.add(f"{key}.{part}{ending}")
                write(f"{key}.cls", "1")
                archive.add(f"{key}.cls")
    convert(["a.tar", "b.tar"])
    same(values("out.h5", part[:-1] or "jpeg"), list(map(by_pillow, files)))


@pytest.mark.parametrize("later", [False, True])
def test_attached_masks_keep_their_indices(later):
    masks = [pixels(channels=1, seed=n) % 3 for n in range(4)]
    for n, mask in enumerate(masks):
        put(f"in/{n}.jpg", encode(pixels(), "JPEG"))
        put(f"masks/{n}.png", encode(palette(mask) if n % 2 else mask))
    convert(attach=None if later else {"mask": "masks"})
    if later:
        h5pack.attach("out.h5", {"mask": "masks"})
    same(values("out.h5", "mask"), masks)
    assert compare_sources("out.h5", None) == []
    os.remove("masks/0.png")
    convert(attach={"mask": "masks"}, unmatched="missing", overwrite=True)
    same(values("out.h5", "mask"), [np.empty((0, 0, 1), np.uint8), *masks[1:]])


def test_format_bytes_leaves_attached_pictures_as_bytes():
    folder(encode(pixels()), encode(pixels()))
    put("in/Thumbs.db", bytes(9))
    masks = [put(f"masks/{n}.png", encode(pixels(channels=1))) for n in range(2)]
    convert(format="bytes", attach={"mask": "masks"})
    assert [row.tobytes() for row in values("out.h5", "mask")] == masks


def test_a_column_of_bytes():
    files = [encode(pixels()), None, encode(pixels())[:99], encode(pixels(5, 7, 1))]
    pq.write_table(pa.table({"photo": files, "y": range(4)}), "t.parquet")
    with pytest.raises(
        h5pack.DataError, match=r"t\.parquet, row 2, column 'photo': this image file is cut off"
    ):
        convert("t.parquet", dtype={"photo": "image"})
    convert("t.parquet", dtype=["photo=image", "float32"], on_error="skip-row")
    expected = [pixels(), np.empty((0, 0, 3), np.uint8), pixels(5, 7, 1).repeat(3, axis=2)]
    same(values("out.h5", "photo"), expected)
    with pytest.raises(h5pack.DataError, match="takes the bytes or the paths of files, not int64"):
        convert("t.parquet", dtype={"y": "image"}, overwrite=True)


def table_of_paths(arrays, folder="photos"):
    paths = sorted(Path("photos").rglob("*.png"), key=lambda path: int(path.stem))
    lines = [f"{Path(os.path.relpath(path, folder)).as_posix()},{path.stem}\n" for path in paths]
    write(f"{folder}/t.csv", "photo,n\n" + "".join(lines))
    return f"{folder}/t.csv"


@pytest.mark.parametrize("piece_rows", [2, 256])
def test_a_column_of_paths(monkeypatch, piece_rows):
    monkeypatch.setattr(named_files, "_MAX_ROWS", piece_rows)
    arrays = photos()
    table, flags = table_of_paths(arrays), {"dtype": {"photo": "image"}, "field": {"n": "n"}}
    convert(table, **flags, sync=True)
    same(values("out.h5", "photo"), arrays)
    put("photos/cat/1.png", encode(arrays[0]))
    assert compare_sources("out.h5", None)
    convert(table, **flags, sync=True)
    same(values("out.h5", "photo")[:2], arrays[:1] * 2)
    assert convert(table, **flags, max_rows=5, overwrite=True)["rows"] == 5

    os.remove("photos/cat/4.png")
    put("photos/dog/9.png", b"?")
    with pytest.raises(
        h5pack.DataError, match=r"t\.csv, line 6, row 4, column 'photo': 'cat/4\.png': there is no"
    ):
        convert(table, **flags, overwrite=True)
    Path(table).write_text(Path(table).read_text().replace("7.png,7", "7.png,7,7"))
    np.save("z.npy", np.arange(12))
    convert(table, **flags, overwrite=True, on_error="skip-row", attach={"z": "z.npy"})
    kept = [0, 1, 2, 3, 5, 6, 8, 10, 11]
    with h5pack.open("out.h5") as store:
        assert (
            store["n"][:].tolist() == store["z"][:].tolist() == store.locate(slice(None)).row.tolist() == kept
        )
        same(store["photo"][2:], [arrays[n] for n in kept[2:]])


def test_paths_stay_in_the_tables_folder_or_the_root():
    arrays = photos(2)
    table, flags = table_of_paths(arrays, "tables"), {"dtype": {"photo": "image"}, "overwrite": True}
    write("tables/links.csv", "photo,n\nlink.png,0\n")
    if WINDOWS:  # where symbolic links need a privilege
        write("tables/links.csv", "photo,n\n..\\photos\\cat\\0.png,0\n")
    else:
        os.symlink("../photos/cat/0.png", "tables/link.png")
    write("tables/bare.csv", "photo,n\ncat/0.png,0\n")
    for source in (table, "tables/links.csv", "tables/bare.csv"):
        with pytest.raises(h5pack.DataError, match=r"outside the table's folder.*--root|no such file"):
            convert(source, **flags)
        convert(source, **flags, root="photos")
        same(values("out.h5", "photo")[:1], arrays[:1])


def test_paths_may_have_backslashes():
    arrays = photos(2)[:1]
    write("t.csv", "photo,n\nphotos\\cat\\0.png,0\n")
    convert("t.csv", dtype={"photo": "image"})
    same(values("out.h5", "photo"), arrays)


def test_paths_may_be_attached_or_labels():
    arrays = photos(2)
    write("in/a.csv", "id,x\n7,0.5\n8,1.5\n")
    write("photos/t.csv", "photo\ncat/0.png\ndog/1.png\n")
    write("l.csv", "id,photo\n8,dog/1.png\n7,cat/0.png\n")
    for flags in ({"attach": {"photo": "photos/t.csv"}}, {"labels": "l.csv", "on": "id", "root": "photos"}):
        convert(dtype={"photo": "image"}, overwrite=True, **flags)
        same(values("out.h5", "photo"), arrays)


def test_python_gives_bytes_or_paths():
    arrays = photos(2)
    with h5pack.Writer("out.h5", dtype={"a": "image"}) as writer:
        for array in arrays:
            writer.append({"a": encode(array)})
    h5pack.attach("out.h5", {"b": ["photos/cat/0.png", Path("photos/dog/1.png")]}, dtype="image")
    same(values("out.h5", "a") + values("out.h5", "b"), arrays * 2)


def test_a_writer_that_began_with_grey_says_how_to_take_colours():
    def write_both(dtype):
        with h5pack.Writer("out.h5", dtype={"a": dtype}) as writer:
            writer.append({"a": encode(pixels(channels=1))})
            writer.append({"a": encode(pixels())})

    with pytest.raises(h5pack.DataError, match="give it the dtype rgb"):
        write_both("image")
    write_both("rgb")
    same(values("out.h5", "a"), [pixels(channels=1).repeat(3, axis=2), pixels()])


def test_a_transform_gets_pixels():
    arrays = photos(4)
    convert("photos", transform=lambda row, path: {**row, "mean": row["image"].mean()}, workers=1)
    assert h5pack.open("out.h5")["image"].encoded[0] == encode(arrays[0])
    convert("photos", transform=lambda row, path: {"image": row["image"][:9, :9]}, workers=1, overwrite=True)
    same(values("out.h5", "image"), [array[:9, :9] for array in arrays])


@pytest.mark.parametrize("format", [None, "bytes"])
def test_concat_joins_the_sounds_that_a_transform_gives(format):
    files = [sound(tone(5)), sound(tone(7))]
    folder(*files, ending="wav")
    convert(format=format, concat=True, transform=lambda row, path: row, workers=1)
    assert len(h5pack.open("out.h5")) == (sum(map(len, files)) if format else 12)


def test_rows_survive_shuffling_merging_and_exporting(cli):
    arrays = photos()
    put("photos/cat/0.png", encode(arrays[0][..., :1]))
    arrays[0] = arrays[0][..., :1].repeat(3, axis=2)
    convert("photos", shuffle=True, compression="blosc")
    with h5pack.open("out.h5") as store:
        same(store["image"][:], [arrays[int(Path(path).stem)] for path in store.locate(slice(None)).source])
    h5pack.convert("photos/cat/0.png", "a.h5")
    h5pack.convert("photos", "b.h5", exclude="0.png")
    same(h5pack.open(["a.h5", "b.h5"])["image"][:], arrays)
    h5pack.merge(["a.h5", "b.h5"], "merged.h5")
    cli("export", "merged.h5", "-o", "t.parquet")
    assert pq.read_table("t.parquet")["image"][3].as_py() == encode(arrays[3])
    for source in ("merged.h5", "t.parquet", h5pack.open("merged.h5").select(slice(None))):
        convert(source, overwrite=True)
        same(values("out.h5", "image"), arrays)


@pytest.mark.parametrize("how", ["sync", "append"])
def test_a_store_of_images_grows(how):
    grey = [pixels(channels=1, seed=n) for n in range(2)]
    for count in (1, 2):
        put(f"in/{count}.png", encode(grey[count - 1]))
        assert convert(**{how: True})["rows_added"] == 1
    put("in/3.png", encode(pixels()))
    if how == "append":
        with pytest.raises(h5pack.DataError, match=r"in/3\.png: .* RGB image .* but L image"):
            convert(append=True)
        same(values("out.h5", "image"), grey)
    else:
        convert(sync=True)
        same(values("out.h5", "image"), [*(each.repeat(3, axis=2) for each in grey), pixels()])


def test_an_image_without_alpha_is_opaque_in_a_store_that_has_it():
    for channels in (4, 3):
        put(f"in/{channels}.png", encode(pixels(channels=channels)))
        convert(append=True)
    same(values("out.h5", "image"), [pixels(channels=4), by_pillow(encode(pixels()), "RGBA")])
