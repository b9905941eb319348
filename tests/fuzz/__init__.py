"""Seeded fuzzers of the parsers that are our own."""

import random

from tests.fuzz.parsers import env_file, framing, lists
from tests.fuzz.served import openapi, scripts, sign_in

FUZZERS = {each.__name__: each for each in (framing, lists, env_file, sign_in, scripts, openapi)}


def chance_for(name, number):
    return random.Random(f"{name} {number}")
