"""netCDF files as sources. The netCDF4 library and xarray are the oracles for what they hold."""

import gzip
import json
import os
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from objects import pack, refusal, same
from shell import words

import h5pack

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # its wheels may be built against another NumPy
    netCDF4 = pytest.importorskip("netCDF4")

FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC", "NETCDF4"]
LAT, LON = np.array([10.0, 20, 30]), np.array([0.0, 5, 10])
GRID = LAT[:, None] + LON / 100


def write(path="in.nc", format="NETCDF4", unlimited=(), attributes=(), **variables):
    """Each variable is its dimensions, its stored values and, if it has any, its attributes."""
    Path(path).parent.mkdir(exist_ok=True)
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.setncatts(dict(attributes))
        for name, (dimensions, values, *more) in variables.items():
            values, own = np.asarray(values), dict(*more)
            for dimension, size in zip(dimensions.split(), values.shape, strict=True):
                if dimension not in file.dimensions:
                    file.createDimension(dimension, None if dimension in unlimited else size)
            kind = str if values.dtype.kind == "U" else values.dtype
            variable = file.createVariable(
                name, kind, dimensions.split(), fill_value=own.pop("_FillValue", None)
            )
            variable.set_auto_maskandscale(False)
            variable[...] = values
            variable.setncatts(own)
    return path


def month(number, path=None, **changes):
    """Three days on a square grid, so that nothing can be told by its length."""
    variables = {
        "time": ("time", np.arange(3, dtype="i4"), {"units": f"days since 2020-{number}-1"}),
        "lat": ("lat", LAT, {"units": "degrees_north"}),
        "lon": ("lon", LON),
        "land": ("lat lon", (GRID > 20).astype("i1")),
        "t": ("time lat lon", temperatures(number), {"units": "K", "long_name": f"month {number}"}),
    }
    return write(path or f"in/{number}.nc", **variables | changes)


def temperatures(*months):
    return np.stack([GRID + 100 * number + day for number in months for day in range(3)])


def days(*months):
    return np.concatenate([np.datetime64(f"2020-{n:02d}-01", "s") + np.arange(3) * 86400 for n in months])


def check_months(path, *months):
    with h5pack.open(path) as store:
        order = store["time"][:].argsort()
        same(store[order], t=temperatures(*months), time=days(*months))
        same(store.constants, lat=LAT, lon=LON, land=(GRID > 20).astype("i1"))
        assert (store["t"].attrs["units"], store["t"].attrs["dimensions"]) == ("K", ["lat", "lon"])


def advice(message, flag):
    return words(re.search(rf"{flag} (\S+?),?( |$)", message)[1])[0]


# Values


@settings(max_examples=60)
@given(st.data())
def test_values_are_those_of_the_library(data):
    format = data.draw(st.sampled_from(FORMATS))
    wide = ["u1", "u2", "u4", "i8"] if format in ("NETCDF4", "NETCDF3_64BIT_DATA") else []
    dtype = np.dtype(data.draw(st.sampled_from(["i1", "i2", "i4", "f4", "f8", *wide])))
    number = st.integers(0 if dtype.kind == "u" else -9, 9).map(dtype.type)
    default = [dtype.type(netCDF4.default_fillvals[dtype.str[1:]])] if dtype.itemsize > 1 else []
    real = st.sampled_from([np.float32(0.1), 0.3, np.float32(-2), 273.15])
    choices = {
        **dict.fromkeys(("_FillValue", "valid_min", "valid_max"), number),
        **dict.fromkeys(
            ("missing_value", "valid_range"), st.lists(number, min_size=2, max_size=2).map(np.sort)
        ),
        **dict.fromkeys(("scale_factor", "add_offset"), real),
        **({"_Unsigned": st.just("true")} if dtype.kind == "i" and dtype.itemsize < 8 else {}),
    }
    attributes = data.draw(st.fixed_dictionaries({}, optional=choices))
    values = data.draw(st.lists(st.one_of(number, *map(st.just, default)), min_size=6, max_size=6))
    if dtype == "i8" and "_FillValue" in attributes:  # no float64 holds the default, which is data then
        values = [0 if value in default else value for value in values]
    write(format=format, v=("step x", np.array(values, dtype).reshape(3, 2), attributes))
    with netCDF4.Dataset("in.nc") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        file["v"].set_auto_scale(
            "_Unsigned" in attributes or bool({"scale_factor", "add_offset"} & {*attributes})
        )
        expected = file["v"][:]
    stored = pack("in.nc")["v"]
    np.testing.assert_array_equal(stored, expected.astype("f8").filled(np.nan))
    assert expected.dtype.kind != "f" or stored.dtype == expected.dtype
    if format.startswith("NETCDF4"):
        with h5pack.open("in.nc") as store:
            if store["v"].dtype.kind == "f" or stored.dtype.kind != "f":
                np.testing.assert_array_equal(store["v"][:], stored)
            else:
                with pytest.raises(h5pack.StoreError, match="a missing value does not fit"):
                    store[:]


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_types_are_those_of_xarray(engine):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("netCDF4" if engine == "netcdf4" else engine)
    stored = np.array([[2, 4, -9], [7, -9, 100], [0, 1, -100]])
    packings = {
        "single": ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3), "_FillValue": -9}),
        "double": ("i2", {"scale_factor": 0.1, "add_offset": 273.15}),
        "wide": ("i4", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3)}),
        "short": ("i2", {"missing_value": np.int16(-9)}),
        "long": ("i8", {"_FillValue": -9}),
        "float": ("f4", {"_FillValue": -9.0}),
        "unsigned": ("i1", {"_Unsigned": "true", "_FillValue": -9}),
        "plain": ("f8", {}),
        "whole": ("i4", {}),
    }
    variables = {name: (("step", "x"), stored.astype(dtype), own) for name, (dtype, own) in packings.items()}
    variables["letters"] = ("step", np.array([b"owl", b"", b"wren"]))
    xarray.Dataset(variables, {"step": [1, 2, 3]}).to_netcdf("in.nc", engine=engine)
    with xarray.open_dataset("in.nc", engine=engine) as file:
        expected = {name: file[name].values for name in (*packings, "step")}
    same(pack("in.nc"), letters=["owl", "", "wren"], **expected)
    same(pack("in.nc", transform=lambda fields, path: fields), letters=["owl", "", "wren"], **expected)
    same(h5pack.open("in.nc", fields=list(expected))[:], **expected)


def test_attributes_that_the_library_misreads():
    write(
        pixel=("n", np.array([0, 255], "u1")),
        unsigned=("n", np.array([-2, -1], "i1"), {"_Unsigned": "true", "missing_value": np.uint8(255)}),
        wind=("n", np.array([-900, 900], "i2"), {"scale_factor": 0.1, "valid_range": [-100.0, 100.0]}),
    )
    expected = {"pixel": np.array([0, 255], "u1"), "wind": np.array([-90.0, 90.0])}
    same(pack("in.nc"), unsigned=np.array([254, np.nan], "f4"), **expected)


def test_odd_attributes_are_read_as_the_library_reads_them():
    letters = np.array([[b"a", b"b"], [b"c", b""]])
    write(x=("n", [1, 2], {"missing_value": "N/A"}), word=("n two", letters, {"_Encoding": "bytes"}))
    with netCDF4.Dataset("in.nc", "a") as file:
        echo = file.createVariable("echo", file.createVLType("i2", "shorts"), ("n",))
        echo[0], echo[1] = np.int16([1, 2]), np.int16([3])
        echo.scale_factor = 0.5
        expected = list(echo[:])
    assert expected[1] == 1.5
    same(pack("in.nc"), x=np.array([1, 2]), word=["ab", "c"], echo=expected)


@pytest.mark.filterwarnings("ignore:.*is an enum")
def test_types_of_netcdf_4_and_what_was_never_written():
    with netCDF4.Dataset("in.nc", "w") as file:
        for name, size in {"step": None, "letters": 4, "band": 2}.items():
            file.createDimension(name, size)
        file.createVariable("band", "f4", ("step", "band"))[:3] = 1
        file.createVariable("short", "i2", ("step",))[:2] = [1, 2]
        file.createVariable("word", str, ("step",))[:3] = np.array(["é", "", "wren"])
        file.createVariable("flag", "S1", ("step",))[:3] = np.array(list("abc"), "S1")
        file.createVariable("title", "S1", ("letters",))[:] = np.array(list("tit\0"), "S1")
        file.createVariable("place", str)[...] = "Oslo"
        latin = file.createVariable("latin", "S1", ("step", "letters"))
        latin._Encoding = "latin1"
        latin[:3] = np.array(["é", "b", "c"], "U4")
        sky = file.createEnumType("u1", "cover", {"clear": 0, "cloud": 1, "none": 255})
        file.createVariable("sky", sky, ("step",), fill_value=255)[:2] = np.array([1, 0], "u1")
        file.createVariable("some", file.createVLType("i4", "ints"), ("step",))[1] = np.array([4, 5], "i4")
        pair = np.dtype([("u", "f4"), ("n", "i2")], align=True)
        records = file.createVariable("r", file.createCompoundType(pair, "pair"), ("step",))
        records[:3] = np.array([(0.5, 7)] * 3, pair)
    expected = {
        "band": np.ones((3, 2), "f4"),
        "short": np.array([1, 2, np.nan], "f4"),
        "word": ["é", "", "wren"],
        "flag": ["a", "b", "c"],
        "latin": ["é", "b", "c"],
        "some": [np.array(row, "i4") for row in ([], [4, 5], [])],
        "r_u": np.full(3, 0.5, "f4"),
        "r_n": np.full(3, 7, "i2"),
    }
    same(pack("in.nc", dtype={"sky": "category"}), sky=["cloud", "clear", ""], **expected)
    same(pack("in.nc"), sky=np.array([1, 0, np.nan], "f4"), **expected)
    with h5pack.open("out.h5") as store:
        assert store.constants == {"title": "tit", "place": "Oslo"}
        assert store["sky"].attrs == {"flag_values": [0, 1, 255], "flag_meanings": "clear cloud none"}


def test_a_variable_that_the_library_passes_over_is_refused():
    import h5py

    write(x=("n", [1.0, 2.0]))
    with h5py.File("in.nc", "a") as file:
        file["odd"] = np.zeros(2, "V3")
    same(pack("in.nc", drop=advice(refusal("in.nc"), "--drop")), x=np.array([1.0, 2]))


@pytest.mark.parametrize("format", FORMATS[:3])
@pytest.mark.parametrize("unlimited", [(), ("n",)])
@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_netcdf_3_file_that_is_cut_short_is_refused(format, unlimited, names):
    variables = {name: ("n", np.arange(7, dtype="i2"), {"units": "µm", "limits": [1.0, 2]}) for name in names}
    whole = Path(write("in.nc", format, unlimited, {"title": "birds"}, **variables)).read_bytes()
    Path("in.nc.gz").write_bytes(gzip.compress(whole))
    same(pack("in.nc.gz"), **dict.fromkeys(names, np.arange(7, dtype="i2")))
    Path("in.nc").write_bytes(whole[:-8])
    assert "cut short" in refusal("in.nc")


def test_without_the_library_the_error_says_how_to_install_it(monkeypatch):
    month(1)
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    with pytest.raises(h5pack.H5packError, match=re.escape("checkout, run: pip install '.[science]'")):
        h5pack.convert("in", "out.h5", on_error="skip-file")


# Times


@pytest.mark.parametrize(
    ("units", "counts"),
    [
        ("hours since 1-1-1 00:00:0.0", np.array([17_067_072, 17_067_078.5])),
        ("hours since 1-1-1 00:00:0.0", np.array([0, 750.0, 13_862_000, 17_067_072])),
        ("Days since 1900-1-1", 45_000 + np.arange(25) / 24),
        ("seconds since 1992-10-8 15:15:42.5 -6:00", np.array([0, 3], "i2")),
        ("minutes since 2020-02-28T23:00:00Z", np.array([-5, 1500], "i4")),
        ("milliseconds since 1970-01-01 00:00:00 UTC", np.array([1_700_000_000_123])),
        ("hours since 2020-01-01 00:00:00+05:30", np.array([0.25], "f4")),
    ],
)
def test_times_are_those_of_cftime(units, counts):
    write(time=("time", counts, {"units": units}))
    expected = np.array([each.isoformat() for each in netCDF4.num2date(counts, units)], "M8[us]")
    stored = pack("in.nc")["time"]
    assert (abs(stored - expected) <= np.timedelta64(1, "us")).all()
    assert not (stored.astype("M8[us]").astype(int) % 1000).any()
    same(h5pack.open("in.nc")[:], time=stored)


def test_missing_times_nanoseconds_and_bounds():
    units = {"units": "days since 2020-01-01  12", "calendar": "Gregorian", "bounds": "edges"}
    fine = ("time", [2**60 + 1, -(2**63)], {"units": "nanoseconds since 1970-01-01"})
    seen = ("time", [-9.0, 0.5], {"units": "hours since 2020-01-01", "_FillValue": -9.0})
    write(time=("time", [0, 1], units), edges=("time two", [[0, 1], [1, 2]]), fine=fine, seen=seen)
    noons = np.array(["2020-01-01T12", "2020-01-02T12", "2020-01-03T12"], "M8[s]")
    expected = {
        "time": noons[:2],
        "edges": noons[[[0, 1], [1, 2]]],
        "fine": np.array([2**60 + 1, "NaT"], "M8[ns]"),
        "seen": np.array(["NaT", "2020-01-01T00:30"], "M8[us]"),
    }
    same(pack("in.nc"), **expected)
    same(h5pack.open("in.nc")[:], **expected)
    leap_day = {"units": "days since 1500-02-28"}
    assert "calendar to julian" in refusal(write(time=("time", [1], leap_day)))
    same(pack(write(time=("time", [1], leap_day | {"calendar": "julian"}))), time=np.array([1]))
    assert "too far" in refusal(write(time=("time", [1e30], {"units": "days since 2020-01-01"})))


def test_another_calendar_counts_from_the_first_origin():
    for number, units in enumerate(["days since 2000-01-01", "hours since 2000-02-30"]):
        write(f"in/{number}.nc", time=("time", [0, 12], {"units": units, "calendar": "360_day"}))
    same(pack("in"), time=np.array([0, 12, 59, 59.5]))
    assert h5pack.open("out.h5")["time"].attrs == {"units": "days since 2000-01-01", "calendar": "360_day"}
    write("in/1.nc", time=("time", [0], {"units": "days since 2000-01-01", "calendar": "365_day"}))
    assert "'noleap' here, but '360_day' before" in refusal("in")
    write("in/1.nc", time=("time", [0], {"units": "days since 2000-01-01"}))
    assert "the calendar '360_day' apart" in refusal("in")


def test_months_are_no_unit_of_time_and_must_share_their_origin():
    for year in (2000, 2001):
        write(f"in/{year}.nc", time=("time", [0, 1], {"units": f"months since {year}-01-01"}))
    same(pack("in/2000.nc"), time=np.array([0, 1]))
    assert "months since 2001" in refusal("in")


# Dimensions


def test_rows_lie_along_time_or_the_unlimited_dimension_or_the_first():
    cube = np.arange(27.0).reshape(3, 3, 3)
    for unlimited, dimensions, axis in [((), "a b time", 2), (("b",), "a b c", 1), ((), "a b c", 0)]:
        write(unlimited=unlimited, x=(dimensions, cube))
        same(pack("in.nc"), x=np.moveaxis(cube, axis, 0))
        same(h5pack.open("in.nc")[:], x=np.moveaxis(cube, axis, 0))
    write(x=("a b c", cube), y=("c a", cube[0]))
    for axis in ("c", 2, -1):
        same(pack("in.nc", axis=axis), x=np.moveaxis(cube, 2, 0), y=cube[0])
    assert "only 'a', 'b', 'c'" in refusal("in.nc", axis="d")


def test_a_note_says_when_the_largest_variable_has_no_rows():
    write(unlimited=("history",), edit=("history", [1]), pressure=("profile level", GRID))
    [note] = h5pack.convert("in.nc", "noted.h5")["notes"]
    same(pack("in.nc", axis=advice(note, "--axis")), pressure=GRID)


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_folder_of_months(format, cli):
    month(1, format=format)
    turned = ("lon time lat", temperatures(2).transpose(2, 0, 1), {"units": "K"})
    month(
        2,
        format=format,
        t=turned,
        land=("lon lat", (GRID.T > 20).astype("i1")),
        lat=("lat", LAT.astype("f4")),
    )
    assert re.search(r"constants.*land.*lat.*lon", cli("convert", "in", "-o", "out.h5").stderr)
    check_months("out.h5", 1, 2)
    assert re.search(r"(?s)t attrs.*units K.*lat constant +float64 \(3,\)", cli("info", "out.h5").stdout)
    record = json.loads(cli("info", "out.h5", "--json").stdout)
    assert "degrees_north" in json.dumps(record)
    cli("verify", "out.h5", "--sources")


def test_open_reads_a_folder_of_months_as_a_conversion_does():
    check_months([month(1), month(2)], 1, 2)
    with pytest.raises(h5pack.StoreError, match="'land' must be left out"):
        h5pack.open("in/1.nc", fields=["t", "land"])
    for change in ({"lat": ("lat", LAT[::-1])}, {"t": ("time lon lat", temperatures(2))}):
        with pytest.raises(h5pack.StoreError, match=r"2\.nc.*'lat'"):
            h5pack.open([month(1), month(2, **change)], fields="t")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"lat": ("lat", LAT[::-1])}, r"'lat' .* is 30\.0 at \[0\] here, and 10\.0 before"),
        ({"lat": ("lat", LAT, {"units": "radians"})}, "'radians' here, but 'degrees_north' before"),
        ({"t": ("time lat lon", temperatures(2), {"units": "kelvin"})}, "'kelvin' here, but 'K' before"),
        ({"t": ("time y x", temperatures(2))}, r"\['y', 'x'\] here"),
        ({"land": ("lat lon", np.ones((3, 3), "i1"))}, "'land' .* --rows-like t"),
    ],
)
def test_shards_that_mean_something_else_are_refused(change, problem):
    month(1), month(2, **change), month(3)
    message = refusal("in")
    assert "2.nc" in message and re.search(problem, message)
    assert "2.nc" in refusal("in", transform=lambda fields, path: fields)
    same(pack("in", drop=advice(message, "--drop")), t=temperatures(1, 2, 3), time=days(1, 2, 3))
    with pytest.warns(h5pack.H5packWarning, match=r"skipped in/2\.nc"):
        pack("in", on_error="skip-file")
    check_months("out.h5", 1, 3)
    h5pack.convert("in/1.nc", "grown.h5")
    with pytest.raises(h5pack.DataError, match=problem):
        h5pack.convert("in/2.nc", "grown.h5", append=True)


def test_what_differs_from_file_to_file_can_go_on_each_row():
    for n in range(2):
        variables = {
            "level": ("time depth", np.full((2, 3), n)),
            "depth": ("depth", LAT),
            "height": ("", n + 0.5),
        }
        write(f"in/{n}.nc", attributes={"station": f"s{n}"}, **variables)
    rows = pack("in", rows_like=advice(refusal("in"), "--rows-like"), attr="station")
    same(
        rows,
        level=np.repeat([0, 1], 6).reshape(4, 3),
        height=np.repeat([0.5, 1.5], 2),
        station=["s0"] * 2 + ["s1"] * 2,
    )
    same(pack("in", stack=True), level=np.repeat([0, 1], 6).reshape(2, 2, 3), height=np.array([0.5, 1.5]))
    same(h5pack.open("out.h5").constants, depth=LAT)


def test_groups_are_fields_or_sources():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("x", 2)
        for number in (10, 2):
            group = file.createGroup(f"run{number}")
            group.createDimension("step", number)
            group.createVariable("v", "i4", ("step", "x"))[:] = number
            group.createGroup("obs").createVariable("w", "i4", ("step",))[:] = -number
    rows, counts = (
        pack("in.nc", from_group=advice(refusal("in.nc"), "--from-group")),
        np.repeat(np.int32([2, 10]), [2, 10]),
    )
    same(rows, v=counts[:, None].repeat(2, 1), **{"obs.w": -counts})
    assert h5pack.open("out.h5").sources == ["in.nc:/run2", "in.nc:/run10"]
    same(pack("in.nc", from_group="*/obs/w"), data=-counts)


def test_a_transform_keeps_the_units_as_those_of_the_source():
    pack(month(1), transform=lambda fields, path: {"t": fields["t"] - 273.15})
    attrs = h5pack.open("out.h5")["t"].attrs
    assert attrs["source_units"] == "K" and "units" not in attrs


# Constants last


def test_constants_survive_every_way_of_writing():
    month(1), month(2)
    h5pack.convert("in", "out.h5")
    h5pack.convert(month(3), "out.h5", append=True)
    check_months("out.h5", 1, 2, 3)
    os.remove("in/1.nc"), month(4)
    h5pack.convert("in", "out.h5", sync=True)
    check_months("out.h5", 2, 3, 4)
    h5pack.convert("in", "shuffled.h5", shuffle=True)
    h5pack.convert("out.h5", "copy.h5", compression="gzip")
    h5pack.convert(h5pack.open("out.h5").select(slice(None)), "view.h5")
    for index in (1, 2):
        h5pack.convert("in", f"part{index}.h5", part=f"{index - 1}/2")
    h5pack.merge(["part1.h5", "part2.h5"], "merged.h5")
    for path in ("shuffled.h5", "copy.h5", "view.h5", "merged.h5", "part?.h5"):
        check_months(path, 2, 3, 4)
    h5pack.convert(month(5, "other.nc", lon=("lon", -LON)), "other.h5")
    with pytest.raises(h5pack.H5packError, match="'lon'"):
        h5pack.merge(["out.h5", "other.h5"], "never.h5")


def test_parts_that_began_with_other_axes_and_origins_merge():
    for number, dimensions in enumerate(["time y x", "time x y"]):
        time = ("time", [0], {"units": f"days since 200{number}-01-01", "calendar": "noleap"})
        write(f"in/{number}.nc", time=time, t=(dimensions, [GRID[:2].T if number else GRID[:2]]))
    for number in range(2):
        h5pack.convert(f"in/{number}.nc", f"part{number}.h5")
    h5pack.merge(["part0.h5", "part1.h5"], "merged.h5")
    same(h5pack.open("merged.h5")[:], t=np.stack([GRID[:2]] * 2), time=np.array([0, 365]))


def test_a_first_file_on_another_grid_is_the_one_that_is_skipped():
    month(1, lon=("lon", -LON)), month(2), month(3)
    with pytest.warns(h5pack.H5packWarning, match=r"skipped in/1\.nc"):
        pack("in", on_error="skip-file")
    check_months("out.h5", 2, 3)


def test_attached_files_must_share_the_grid():
    rain = ("time lat lon", temperatures(1))
    assert "rain" in pack(month(1), attach={"rain": month(1, "rain.nc", rain=rain)})
    with pytest.raises(h5pack.DataError, match=r"rain\.nc.*'lat'"):
        pack(month(1), attach={"rain": month(1, "rain.nc", rain=rain, lat=("lat", -LAT))})


def test_a_file_for_each_step_or_for_none():
    for day in range(2):
        time = ("", day, {"units": "days since 2020-01-01"})
        write(f"in/{day}.nc", t=("lat lon", GRID + day), lon=("lon", LON), time=time)
    assert "--stack" in refusal("in")
    same(pack("in", stack=True), t=np.stack([GRID, GRID + 1]), time=days(1)[:2])
    nothing = {"time": ("time", np.empty(0, "i4")), "t": ("time lat lon", np.empty((0, 3, 3)))}
    with pytest.warns(h5pack.H5packWarning, match="has no rows"):
        pack([month(1, "a.nc", unlimited=["time"], **nothing), month(2, "b.nc")])
    check_months("out.h5", 2)


def test_a_store_inside_a_netcdf_file_is_a_store():
    h5pack.convert(month(1), month(2), to_group="packed")
    same(pack("in/2.nc", from_group="packed"), t=temperatures(1), time=days(1))


def test_a_resumed_conversion_knows_the_constants_so_far():
    month(1), month(2, lon=("lon", -LON))
    for resume in (False, True):
        with pytest.raises(h5pack.DataError, match="'lon'"):
            h5pack.convert("in", "out.h5", resume=resume)
    month(2)
    h5pack.convert("in", "out.h5", resume=True)
    check_months("out.h5", 1, 2)


def test_constants_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr("h5pack.formats.variables.MAX_CONSTANT_BYTES", 50)
    assert "--drop" in refusal(month(1))
