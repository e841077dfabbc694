"""A setting for Gloo that a trainer may ask for."""

from pipeloom.executor._native import extension


def stop_gloo_preempting() -> int:
    """Puts the I/O threads of all Gloo groups that this process has now under SCHED_BATCH.

    That speeds up small messages where cores are few. Returns how many threads it has changed;
    one with another policy than the default is left alone.
    """
    return extension.stop_gloo_preempting()
