"""Time every route with small and large uploads, and small ones while large ones pour in."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

from benchmarks.load import Bodies, as_forms, load
from benchmarks.servers import machine, print_header, print_row, running, steadygaze

BATCH = 8
GET = Bodies([])
OPTIONS = {"JPEG": {"quality": 92}, "PNG": {"compress_level": 1}}


def uploads(size: tuple[int, int], form: str, count: int = 1) -> list[bytes]:
    """The example cat under random patches of light, so that the files are no near copies of each other.

    They have a camera's grain, without which a large file would be too easy to decode.
    """
    cat, random = Image.open(Path(__file__).parent.parent / "examples" / "cat.jpg"), np.random.default_rng(size)
    grain, files = Image.effect_noise(size, 3).convert("RGB"), []
    for _ in range(count):
        light = Image.fromarray(random.integers(256, size=(12, 12), dtype=np.uint8)).convert("RGB")
        lit = Image.blend(cat, light.resize(cat.size), 0.4).resize(size)
        ImageChops.add(lit, grain, offset=-128).save(file := BytesIO(), form, **OPTIONS.get(form, {}))
        files.append(file.getvalue())
    return files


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
    files = {"32 px PNG": uploads((32, 32), "PNG", 1000), "500 px JPEG": uploads((500, 375), "JPEG", 500)}
    files["12 MP JPEG"], large_pngs = uploads((4000, 3000), "JPEG", 16), uploads((4000, 3000), "PNG", 2)
    print(machine(), {name: f"{len(some[0]) / 1e3:.0f} kB" for name, some in files.items()})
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
                for some in files.values():
                    _, lone, _ = timed(server.url + route, make(some), 1, given.seconds)
                    rate, _, _ = timed(server.url + route, make(some), max(2, 8 // images), given.seconds)
                    cells.append(f"{lone:.0f} / {rate * images:.0f}")
                print_row(name, *cells)

            floods = {"12 MP JPEG": files["12 MP JPEG"], "12 MP PNG": large_pngs}
            others = {name: ("/v1/classify", Bodies(files[name])) for name in ("32 px PNG", "500 px JPEG")}
            others |= {f"`{route}`": (route, GET) for route in ("/readyz", "/healthz", "/v1/models", "/metrics")}
            print_header("Median / 99th percentile, ms", *others)
            for name, flood in {"Idle": None, **{f"Beside 8 × {name}": some for name, some in floods.items()}}.items():
                with ThreadPoolExecutor() as pool:
                    if flood:
                        pool.submit(
                            timed, server.url + "/v1/classify", Bodies(flood), 8, given.seconds * len(others) + 1
                        )
                    timings = [timed(server.url + route, bodies, 1, given.seconds) for route, bodies in others.values()]
                print_row(name, *(f"{median:.1f} / {worst:.1f}" for _, median, worst in timings))


if __name__ == "__main__":
    main()
