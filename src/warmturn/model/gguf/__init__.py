"""GGUF files, which are read as the Hugging Face checkpoints that they were converted from.

`header.py` reads a file's metadata, and `blocks.py` unpacks its tensor types. `architectures/` and
`tokenizer.py` undo llama.cpp's conversion, and `source.py` joins them all.
"""
