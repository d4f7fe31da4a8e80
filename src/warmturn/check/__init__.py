"""`warmturn check`: tries one checkpoint, with the user's options, on the user's hardware.

`run.py` lists the checks, each of which returns a `Finding`. `driver.py` runs their requests.
"""
