"""Random scripts, dense in what the gateway rewrites. They use only their own data, and always end."""

import re

START = 'n = 3\nxs = [3, 1, 2, 1]\nd = {"a": 1, "B": 2}\nwords = ["b", "A", "c d"]\n'

# A capital in angle brackets is replaced by one of its forms, of which the first has no such part.
# N is a number, L a list of numbers, G any iterable of them, T a text, W a list of texts, B a truth,
# and S a statement. <v> is one variable throughout its form.
GRAMMAR = {
    "N": [
        *(
            "n",
            "1",
            "0",
            "-2",
            "len(<L>)",
            "sum(<G>)",
            "<N> + <N>",
            "(<N>) * (<N>)",
            "(<N>) // 2",
            "(<N>) % 3",
        ),
        *("next((<v> for <v> in <L> if <v> > <N>), -1)", "max(<G>, default=0)", "d.get(<T>, <N>)"),
        *("(<N> if <B> else <N>)", "(lambda <v>: <v> + <N>)(<N>)", "(lambda <v>=<N>: <v>)()", "(n := <N>)"),
        *("min(<L> + [0], key=abs)", "next(iter(<L>), 0)", "(<L> + [5])[0]", "int(<B>)"),
    ],
    "L": [
        *("xs", "[]", "[<N>, <N>]", "list(<G>)", "sorted(<G>)", "[*<G>]", "(<L>)[1:]", "(<L>)[::-1]"),
        *("[<v> + <N> for <v> in (<L>)]", "[<v> for <v> in <G> if <B>]", "list(d.values())"),
        *("[<v> for <v> in [<v> * 2 for <v> in <L>]]", "[(lambda <v>: <v> + 1)(<v>) for <v> in <L>]"),
        *("[(lambda <v>: <v>)(<v>=<v>) for <v> in <L>]", "[y for <v> in <L> for y in [<v>, <N>]]"),
        *("sorted({<v> for <v> in <L>})", "sorted(<L>, key=xs.count)", "[<v> for _, <v> in enumerate(<G>)]"),
    ],
    "G": [
        *("xs", "<L>", "(<v> + <N> for <v> in <L>)", "map(abs, <L>)", "filter(None, <L>)", "range(3)"),
        *("map(xs.count, <L>)", "map(len, <W>)", "reversed(<L>)", "(d[<v>] for <v> in d)"),
    ],
    "T": [
        *(
            '"a"',
            '"B"',
            '"{x}\\n"',
            "str(<N>)",
            '"-".join(<W>)',
            "str.upper(<T>)",
            "max(d, key=d.get, default='')",
        ),
        *(
            "json.dumps(<L>)",
            "re.sub('[a-c]', lambda m: m.group(0) * 2, <T>)",
            "re.sub('a|b', '-', <T>, count=2)",
        ),
        *(
            "f'{n:>3}{xs!r}'",
            "str([f'{<v>=}' for <v> in <L>])",
            "'%s %d' % (<T>, <N>)",
            "str.strip(<T>, 'a')",
        ),
    ],
    "W": [
        *("words", "list(d)", "sorted(<W>, key=str.lower)", "list(map(str.upper, <W>))", "(<T>).split()"),
        *("sorted(d, key=d.get, reverse=<B>)", "[str(<v>) for <v> in <G>]", "list(filter(d.get, <W>))"),
        *("list({<v>: 1 for <v> in <W>})", "str.split(<T>, maxsplit=1)"),
    ],
    "B": [
        *("True", "<N> < <N>", "<N> in <G>", "any(<v> > <N> for <v> in <L>)", "all(<G>)", "not (<L>)"),
        *("(<B> and <B>)", "<L> == <L>", "bool(<v> for <v> in <L>)"),
    ],
    "S": [
        *("pass", "n = <N>", "xs = (<L>)[:6]", "d[<T>] = <N>", "words = <W>", "n += <N>", "xs.sort(key=abs)"),
        *(
            "del xs[<N>]",
            "del xs[1:<N>]",
            "del xs[::2]",
            "del d[<T>]",
            "del xs[0], xs[-1]",
            "<v> = <N>\ndel <v>",
        ),
        "try:\n    del d[<T>]\nexcept KeyError:\n    n = 9",
        "try:\n    del xs[<N>]\nexcept IndexError:\n    n = 8",
        "for <v> in list(<G>):\n    n += <v>\nelse:\n    n += 1",
        "def f(<v>, k=<N>):\n    return [<v> + k for <v> in [<v>]]\nxs = f(<N>)",
        "def f(<v>):\n    return sum(<v> + y for y in <L>)\nn = f(<N>)",
        "g = (<v> for <v> in <L>)\nn = next(g, 0)\nxs = list(g) + list(g)",
        "match <L>:\n    case [<v>, *rest]:\n        xs = [*rest, <v>]\n    case _:\n        n = 0",
        "<v> = <N>\nxs = [<v> for <v> in <L>] + [<v>]",
        "if <B>:\n    return <L>",
    ],
}
VARIABLES = ["x", "x", "id", "type", "dir", "input", "hash", "time", "call", "saved", "result", "format"]


def expanded(symbol, chance, depth):
    form = chance.choice(GRAMMAR[symbol]) if depth else GRAMMAR[symbol][0]
    form = form.replace("<v>", chance.choice(VARIABLES))
    return re.sub(r"<([A-Z])>", lambda part: expanded(part[1], chance, chance.randrange(depth)), form)


def program(chance):
    statements = [expanded("S", chance, 3) for _ in range(chance.randint(0, 3))]
    value = expanded(chance.choice("NLTWB"), chance, 4)
    return START + "\n".join([*statements, f"return [{value}, n, xs, d, words]"])
