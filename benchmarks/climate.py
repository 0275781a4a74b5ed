"""A folder of monthly netCDF files, as reanalyses ship them."""

from __future__ import annotations

from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import Bench, Contender, converter, script

_STEPS = 120
#: How much more memory four times the input may take and still count as flat.
_FLAT = 1.2


def _write_months(folder: Path, months: int, grid: tuple[int, int], *, compressed: bool) -> Path:
    """Temperatures every six hours. Each file has its own packing and origin of time, and some gaps."""
    import netCDF4

    folder.mkdir(parents=True, exist_ok=True)
    lat, lon = np.linspace(90, -90, grid[0]), np.linspace(0, 360, grid[1], endpoint=False)
    noise = np.random.default_rng(0).normal(0, 300, (_STEPS, *grid))
    packed = (noise + 25_000 * np.cos(np.radians(lat))[:, None]).astype("i2")
    packed[:, :3, :5] = -32767
    for month in range(1, months + 1):
        format = "NETCDF4" if compressed else "NETCDF3_64BIT_OFFSET"
        with netCDF4.Dataset(folder / f"{month:02d}.nc", "w", format=format) as file:
            for name, values in {"time": np.arange(_STEPS, dtype="i4") * 6, "lat": lat, "lon": lon}.items():
                file.createDimension(name, None if name == "time" else len(values))
                file.createVariable(name, values.dtype, (name,))[:] = values
            file["time"].units = f"hours since 2020-{month:02d}-01"
            t2m = file.createVariable(
                "t2m", "i2", ("time", "lat", "lon"), zlib=compressed, complevel=1, fill_value=-32767
            )
            t2m[:] = packed + (packed > 0) * np.int16(month)
            t2m.setncatts({"units": "K", "scale_factor": 0.002 + month / 1e5, "add_offset": 250.0 + month})
    return folder


def months(bench: Bench) -> None:
    """12 packed monthly netCDF files, plain and compressed, against a streaming xarray script; memory."""
    grid, ours_path, peer_path = (
        (bench.size(121, 10), 240),
        bench.outputs / "ours.h5",
        bench.outputs / "peer.h5",
    )
    for kind, compressed in (("netCDF-3", False), ("compressed netCDF-4", True)):
        folder = _write_months(bench.inputs / kind, 12, grid, compressed=compressed)
        peers = [
            Contender([script("xarray_peer", folder, peer_path, *how)], [peer_path])
            for how in ([], ["ahead"])
        ]
        ours, *theirs = bench.race(converter(folder, ours_path), *peers, rounds=min(bench.rounds, 3))
        with h5py.File(ours_path) as store, h5py.File(peer_path) as peer:
            assert np.array_equal(store["time"][:] * 10**9, peer["time"][:])
            assert np.array_equal(store["t2m"][::7], peer["t2m"][::7], equal_nan=True)
        best, work = min(theirs, key=lambda run: run.seconds), f"12 months of packed {kind}"
        bench.speed(work, ours.seconds, best.seconds, "xarray", 1)
        bench.cost(f"{work}: peak memory", ours.peak_bytes, best.peak_bytes, "xarray", "bytes")
        # Within --memory, how much waits to be written depends on the machine, so that is kept small here.
        year, quarter = (
            converter(folder, ours_path, "--memory", "32M", "--include", glob).run().peak_bytes
            for glob in ("*.nc", "0[1-3].nc")
        )
        bench.cost(f"{work}, --memory 32M: peak memory", year, quarter, "3 months", "bytes", at_most=_FLAT)
