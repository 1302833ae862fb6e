"""The benchmarks behind docs/performance.md. Run one as `python -m benchmarks.NAME --help`."""
