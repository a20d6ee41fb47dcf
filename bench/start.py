"""From creating a Pod with a cached image to its first 200, against the create call's own latency."""

import contextlib
import statistics
import time

from bench.fleet import fleet

PODS = 200
# Lets the last pod's status and Events be written, so that each start is measured alone.
PAUSE_SECONDS = 0.1


def run(options, scratch):
    creates, starts = [], []
    with fleet(scratch) as pods, contextlib.closing(pods.cluster.connect()) as connection:
        (image,) = pods.images(1)
        for number in range(PODS + 1):
            began = time.perf_counter()
            pods.create(connection, number, image)
            creates.append(1000 * (time.perf_counter() - began))
            while not pods.answers(number):
                if time.perf_counter() - began > 60:
                    raise RuntimeError(f"pod {number} did not start:\n{pods.node.log()[-2000:]}")
                time.sleep(0.001)
            starts.append(1000 * (time.perf_counter() - began))
            time.sleep(PAUSE_SECONDS)
    cold, create, median = starts.pop(0), statistics.median(creates[1:]), statistics.median(starts)
    p99 = statistics.quantiles(starts, n=100)[-1]
    print(f"create call: median {create:.1f} ms")
    print(f"first 200:   median {median:.1f} ms ({median / create:.1f} times that), p99 {p99:.1f} ms")
    print(f"the first pod, with its pull and compile: {cold:.0f} ms")
    return {
        "create_ms": create,
        "median_ms": median,
        "p99_ms": p99,
        "cold_ms": cold,
        "checks": {
            "the median start is within 10 times the create call": median <= 10 * create,
            "p99 is under 500 ms": p99 < 500,
        },
    }
