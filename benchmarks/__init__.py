"""Measurements. docs/performance.md holds the current figures."""

from importlib.util import find_spec

if not find_spec("stallwatch.detector"):  # the checkout's stallwatch/ hides an installed package
    raise SystemExit("the benchmarks need an editable install: run `pip install --editable .` in the checkout")
