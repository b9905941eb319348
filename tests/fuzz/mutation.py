"""Seeded changes to text, bytes and JSON data, which turn a good input into a nearly good one."""

import copy

ODD_TEXT = [
    *"\0\t\n\r \"#$%&'*+,-./:;=?@[\\]`{|}~\x7f\x85\xa0\xe9\u2028\ufeff\ud800\U0001f600\u0130\u00b2\u0663",
    *("\r\n", "${", "${A}", "${A:-", "$$", "{env:A}", "%00", "%ff", "%ED%A0%80", "//", "/*", "..", "://"),
    *("null", "true", "-1", "1e999", "9" * 5000, "x" * 3000, "[" * 2000, ": ", " #", "'''", '"""'),
]
ODD_VALUES = [None, True, False, 0, -1, 2**70, 1.5, 1e308, "", " ", [], {}, [[]], [None], [{}], {"": {}}]


def changed_text(text, chance, pieces=ODD_TEXT):
    for _ in range(chance.choice([1, 1, 2, 4])):
        start = chance.choice([0, len(text), *(chance.randint(0, len(text)) for _ in range(4))])
        end = start + chance.choice([0, 0, 1, 3, 20])
        elsewhere = chance.randint(0, len(text))
        middle = chance.choice([text[:0], text[elsewhere : elsewhere + 12], *chance.choices(pieces, k=3)])
        text = text[:start] + middle + text[end:]
    return text


def changed_bytes(data, chance):
    pieces = [each.encode(errors="surrogatepass") for each in ODD_TEXT] + [b"\xff", b"\xff\xfe", b"\xc3"]
    return changed_text(data, chance, pieces)


def places_in(value):
    """Each container in `value`, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places_in(value[key])


def changed_data(data, chance, borrowed=()):
    """A copy with a few values removed, spoiled, or replaced by its others or by `borrowed` ones."""
    data = copy.deepcopy(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        if not (places := list(places_in(data))):
            break
        (container, key), (other, other_key) = chance.choice(places), chance.choice([*places, *borrowed])
        way, is_dict = chance.randrange(7), isinstance(container, dict)
        if way == 0:
            del container[key]
        elif way == 1 and is_dict:
            container[changed_text(key, chance)] = container.pop(key)
        elif way == 2 and is_dict:
            container[str(other_key)] = copy.deepcopy(chance.choice([other[other_key], *ODD_VALUES[::3]]))
        elif way == 3:
            container[key] = copy.deepcopy(other[other_key])
        elif way > 4 and isinstance(container[key], str):
            container[key] = changed_text(container[key], chance)
        else:
            container[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return data
