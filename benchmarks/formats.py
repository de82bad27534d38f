"""How much of the uncompressed rate `score` keeps on compressed and chunked files."""

import argparse
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import tensorstore as ts
import tifffile

from common import hardware, header, real_sections, row, timed


def store(driver, side, metadata):
    def save(path, volume):
        array = volume.T if driver == "n5" else volume
        spec = {"driver": driver, "kvstore": f"file://{path}", "metadata": metadata}
        layout = ts.ChunkLayout(chunk_shape=[side] * 3)
        opened = ts.open(spec, create=True, dtype=ts.uint8, shape=array.shape, chunk_layout=layout)
        opened.result().write(array).result()

    return save


def hdf5(side):
    def save(path, volume):
        with h5py.File(path, "w") as file:
            file.create_dataset("raw", data=volume, chunks=(side,) * 3, compression=1)

    return save


def tiff(**options):
    return lambda path, volume: tifffile.imwrite(path, volume, bigtiff=True, **options)


FORMS = {
    "uncompressed.tif": tiff(),
    "deflate-strips.tif": tiff(compression="zlib", compressionargs={"level": 1}),
    "lzw-tiles.tif": tiff(compression="lzw", tile=(256, 256)),
}
for side in (64, 128):
    FORMS[f"blosc-{side}.zarr"] = store(
        "zarr", side, {"compressor": {"id": "blosc", "cname": "zstd", "clevel": 1}}
    )
    FORMS[f"gzip-{side}.n5"] = store("n5", side, {"compression": {"type": "gzip", "level": 1}})
    FORMS[f"gzip-{side}.h5"] = hdf5(side)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=2048, help="of the 128 sections")
    parser.add_argument("--only", default="", help="a part of the names of the forms to time")
    arguments = parser.parse_args()
    volume = np.stack(list(real_sections(128, arguments.side)))
    print(f"{hardware()}; {volume.shape}")
    header("File", "Mpx/s", "Share of uncompressed", "Peak MB", "Same queue")
    first = None
    for name, save in FORMS.items():
        if first and arguments.only not in name:
            continue
        folder = Path(tempfile.mkdtemp())
        save(folder / name, volume)
        spent, peak = timed("score", folder / name, "--out", folder / "run")
        queue = [
            line.split(",")[:6] for line in (folder / "run/queue.csv").read_text().splitlines()
        ]
        first = first or (spent, queue)
        row(
            name,
            f"{volume.size / 1e6 / spent:.1f}",
            f"{first[0] / spent:.0%}",
            f"{peak:.0f}",
            queue == first[1],
        )
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
