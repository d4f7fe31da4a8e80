"""What the fork server of `forking.py` imports once, for all the servers that it starts."""

import gc

import transformers.models.llama.configuration_llama  # noqa: F401  It takes two seconds.

import tests.support.scripted  # noqa: F401
import warmturn.engine.loop
import warmturn.ranks.group
import warmturn.server.app
import warmturn.server.listener  # noqa: F401

gc.freeze()  # a collection in a child would copy every page that holds one of these objects
