"""`python -m pipeloom.selftest` checks an installation on the machine that is to train with it.

docs/selftest.md describes it. It has no interface but that command.
"""
