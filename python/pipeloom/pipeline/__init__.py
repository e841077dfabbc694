"""A whole model as its author wrote it, on a pipeline that is chosen for it."""

from pipeloom.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
