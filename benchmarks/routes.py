"""Time every route with small and large uploads, and small ones while large ones pour in."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.load import Bodies, as_forms, load
from benchmarks.servers import machine, print_header, print_row, running, steadygaze

BATCH = 8
GET = Bodies([])
OPTIONS = {"JPEG": {"quality": 92}, "PNG": {"compress_level": 1}}


def upload(size: tuple[int, int], form: str) -> bytes:
    """The example cat with a camera's grain, without which a large file would be too easy to decode."""
    cat = Image.open(Path(__file__).parent.parent / "examples" / "cat.jpg").resize(size, Image.Resampling.BICUBIC)
    grain = np.random.default_rng(0).normal(0, 3, (size[1], size[0], 1)).astype(np.float32)
    file = BytesIO()
    Image.fromarray((np.asarray(cat) + grain).clip(0, 255).astype(np.uint8)).save(file, form, **OPTIONS.get(form, {}))
    return file.getvalue()


def timed(url: str, bodies: Bodies, concurrency: int, seconds: int) -> tuple[float, float, float]:
    result = load(url, bodies, concurrency=concurrency, seconds=seconds)
    assert not result.failed, f"{result.failed} requests to {url} failed"
    return result.rate, result.median_ms, result.p99_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="*", default=["cifar10"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=int, default=2)
    given = parser.parse_args()
    files = {"32 px PNG": upload((32, 32), "PNG"), "500 px JPEG": upload((500, 375), "JPEG")}
    files["12 MP JPEG"] = upload((4000, 3000), "JPEG")
    print(machine(), {name: f"{len(file) / 1e3:.0f} kB" for name, file in files.items()})
    for bundle in given.bundles:
        with running(steadygaze(bundle, "--device", given.device)) as server:
            print_header(f"{Path(bundle).name}: lone ms / images a second at concurrency 8", *files)
            for name, route, make, images in [
                ("`/v1/classify`, raw body", "/v1/classify", Bodies, 1),
                ("`/v1/classify`, multipart", "/v1/classify", as_forms, 1),
                (
                    f"`/v1/classify/batch` of {BATCH}",
                    "/v1/classify/batch",
                    lambda one: as_forms(one, "files", BATCH),
                    BATCH,
                ),
                ("`/v1/heatmap`", "/v1/heatmap", Bodies, 1),
                ("`/v1/heatmap?compare=true`", "/v1/heatmap?compare=true", Bodies, 1),
            ]:
                cells = []
                for file in files.values():
                    _, lone, _ = timed(server.url + route, make([file]), 1, given.seconds)
                    rate, _, _ = timed(server.url + route, make([file]), max(2, 8 // images), given.seconds)
                    cells.append(f"{lone:.0f} / {rate * images:.0f}")
                print_row(name, *cells)

            floods = {"12 MP JPEG": files["12 MP JPEG"], "12 MP PNG": upload((4000, 3000), "PNG")}
            others = {name: ("/v1/classify", Bodies([files[name]])) for name in ("32 px PNG", "500 px JPEG")}
            others |= {f"`{route}`": (route, GET) for route in ("/readyz", "/healthz", "/v1/models", "/metrics")}
            print_header("Median / 99th percentile, ms", *others)
            for name, flood in {"Idle": None, **{f"Beside 8 × {name}": file for name, file in floods.items()}}.items():
                with ThreadPoolExecutor() as pool:
                    if flood:
                        pool.submit(
                            timed, server.url + "/v1/classify", Bodies([flood]), 8, given.seconds * len(others) + 1
                        )
                    timings = [timed(server.url + route, bodies, 1, given.seconds) for route, bodies in others.values()]
                print_row(name, *(f"{median:.1f} / {worst:.1f}" for _, median, worst in timings))


if __name__ == "__main__":
    main()
