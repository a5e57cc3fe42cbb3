"""Times fisherjax side by side with the alternatives, on the same arrays."""

import argparse
import importlib
import os
import platform

import jax

TOPICS = [
    "observed",
    "expected",
    "fit",
    "forecast",
    "third_party",
    "recursions",
    "design",
    "scale",
    "geometry",
    "calls",
    "loops",
    "plots",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "topic", nargs="?", choices=[*TOPICS, "gpu"], help="by default, all but gpu"
    )
    parser.add_argument("only", nargs="?", default="", help="run the cases whose name holds this")
    parser.add_argument(
        "--pause",
        type=float,
        default=0,
        help="seconds to wait before each timed call, while the last one's memory is released",
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], help="by default, cpu but for gpu")
    options = parser.parse_args()
    on_gpu = (options.device or options.topic) == "gpu"
    os.environ["JAX_PLATFORMS"] = "cuda" if on_gpu else "cpu"  # for new processes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # which share the device
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    print(
        f"JAX {jax.__version__} on {jax.default_backend()}, Python {platform.python_version()}, "
        f"{os.cpu_count()} cores, float64. Times are in ms."
    )
    for topic in [options.topic] if options.topic else TOPICS:
        importlib.import_module(f"benchmarks.{topic}").run(options.only, options.pause)
