"""warmturn, ik_llama.cpp and llama.cpp on the same GGUF files. docs/benchmarks.md has the method.

A peer is one of the other two engines, and a setting is a peer with some options. A cell is one
figure to measure, such as decoding at some depth. A history is the KV that is cached beforehand,
and its length is the depth.

`files.py` makes the GGUF files, `settings.py` lists the settings, and `engines.py` drives the
servers. `cells.py` times the requests, `contest.py` has the servers take turns at them, and
`replay.py` plays conversations. `repeats.py` makes long histories from short ones. `results.py`
keeps the measurements, and `report.py` prints them beside the limits from `ceilings.py`.
"""
