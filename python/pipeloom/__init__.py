"""A compiler and runtime for pipeline-parallel training."""

from pipeloom._core import VERSION as __version__

__all__ = ["__version__"]
