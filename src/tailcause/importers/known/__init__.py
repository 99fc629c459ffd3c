"""The layouts of other people's tools. Of two that fit a file, the first counts."""

from tailcause.importers.known import load_tests, proxies, traces, training

LAYOUTS = (*load_tests.LAYOUTS, *traces.LAYOUTS, *proxies.LAYOUTS, *training.LAYOUTS)
