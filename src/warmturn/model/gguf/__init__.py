"""GGUF files, which are read as the Hugging Face checkpoints that they were converted from.

`files.py` finds them, `header.py` reads their metadata, and `blocks.py` unpacks their tensor types.
`tensors.py` reads the tensors. `architectures/` and `tokenizer.py` undo llama.cpp's conversion, and
`source.py` joins them all.
"""
