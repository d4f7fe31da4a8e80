"""warmturn, ik_llama.cpp and llama.cpp on the same GGUF files. docs/benchmarks.md has the method.

`settings.py` lists the peers' settings, and `engines.py` drives the servers. `cells.py` times the
requests, `contest.py` has the servers take turns at them, and `replay.py` plays conversations.
`repeats.py` makes long histories from short ones.
`results.py` keeps the measurements, and `report.py` prints them beside those of `ceilings.py`.
"""
