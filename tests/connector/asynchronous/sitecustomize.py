"""Lets vLLM schedule a step ahead on a CPU, as it does by default on a GPU."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class Loader(SourceFileLoader):
    def get_code(self, name):
        source = self.get_data(self.path)
        source = source.replace(b"async_scheduling = False", b"async_scheduling = True")
        return compile(source, self.path, "exec")


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "vllm.platforms.cpu":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder())
