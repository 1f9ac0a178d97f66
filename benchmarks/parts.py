"""Time long, animated and many-paged uploads against an ordinary photo, through HTTP."""

import argparse
from io import BytesIO
from typing import Any

import httpx
from PIL import Image

from benchmarks.load import Bodies
from benchmarks.routes import timed, uploads
from benchmarks.servers import machine, print_header, print_row, running, without_memory


def joined(size: tuple[int, int], count: int, form: str, **options: Any) -> bytes:
    """One file of that many frames or pages."""
    first, *rest = (Image.open(BytesIO(file)) for file in uploads(size, "JPEG", count))
    first.save(file := BytesIO(), form, save_all=True, append_images=rest, **options)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="*", default=["cifar10", "imagenet"])
    parser.add_argument("--seconds", type=int, default=10)
    given = parser.parse_args()
    files = {
        "Photo, 500 × 375 JPEG": uploads((500, 375), "JPEG")[0],
        "Photo, 12 MP JPEG": uploads((4000, 3000), "JPEG")[0],
        "Panorama, 12,000 × 1,000 JPEG": uploads((12_000, 1000), "JPEG")[0],
        "GIF, 100 frames of 480 × 270": joined((480, 270), 100, "GIF", duration=40),
        "WebP, 50 frames of 640 × 360": joined((640, 360), 50, "WEBP", duration=40, method=0),
        "TIFF, 20 pages of 1,240 × 1,754": joined((1240, 1754), 20, "TIFF", compression="jpeg"),
    }
    print(machine())
    for bundle in given.bundles:
        # With a memory, the repeats of a file would not be answered as a new one is.
        with running(without_memory(bundle)) as server:
            url = server.url + "/v1/classify"
            print_header(f"`{bundle}`, one at a time", "kB", "Parts", "Median ms", "99th percentile")
            for name, file in files.items():
                parts = httpx.post(url, content=file, timeout=60).raise_for_status().json().get("parts") or [file]
                _, median, worst = timed(url, Bodies([file]), 1, given.seconds)
                print_row(name, f"{len(file) / 1e3:,.0f}", len(parts), f"{median:.0f}", f"{worst:.0f}")


if __name__ == "__main__":
    main()
