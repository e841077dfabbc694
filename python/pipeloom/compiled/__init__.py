"""The backend "pipeloom" of torch.compile: Inductor, with a backward that splits into I and W."""

from pipeloom.compiled.backend import backend

__all__ = ["backend"]
