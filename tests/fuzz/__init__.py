"""A differential fuzzer: random native models through every call, against the plain native loop.

A backend and a seed fix a case: its model, its data and its calls. To run some seeds, or to repeat a failure:

    python -m tests.fuzz --backend torch --seeds 0 500

`cases` draws the model and `calls` the calls. `reference` gives the right values and `accuracy` the tolerance.
`runner` puts them together. A `*_models` file supplies what `framework` asks of one backend.
"""
