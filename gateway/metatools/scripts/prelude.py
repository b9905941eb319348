"""The code that runs in the sandbox before each script.

Monty's limits do not cover a value on its way out: a list that holds another twice, twenty times over, is
tiny inside and enormous outside. So only JSON text of a checked length leaves. JSON text comes in too, which
is far quicker than objects. The prelude takes its own names for builtins, since a script may rebind them.
"""

PREFIX = "_toolway_"  # Of the prelude's names. A script may not use it.
MAX_JSON_CHARACTERS = 16 * 2**20  # Of a call's arguments, and of the returned value.
MAX_PRINTED_CHARACTERS = 2**20

# The functions that the gateway supplies. Each gives `(is_json, text)`.
HOST_CALL = f"{PREFIX}host_call"  # (name, arguments as JSON, line, raw); it is awaited.
HOST_SAVED = f"{PREFIX}host_saved"  # (arguments as JSON, line)

PRELUDE = f"""\
import json as $json
$len, $str, $type, $isinstance, $print, $list, $dict = len, str, type, isinstance, print, list, dict
$state = {{"printed": 0, "calls": 0, "unawaited": {{}}}}

def $plain(value):
    kind = $type(value).__name__
    if kind == "coroutine":
        raise TypeError("a call is used without await")
    if kind in ("set", "frozenset", "range", "deque") or "iter" in kind or "dict_" in kind:
        return $list(value)
    if kind in ("datetime", "date", "time"):
        return value.isoformat()
    if kind in ("Decimal", "PosixPath", "PurePosixPath") or $isinstance(value, BaseException):
        return $str(value)
    raise TypeError(kind + " has no JSON form: use dicts, lists, strings and numbers")

def $dumps(value, what):
    text = $json.dumps(value, default=$plain, ensure_ascii=False, separators=(",", ":"))
    if $len(text) > {MAX_JSON_CHARACTERS}:
        raise ValueError(what + " may be at most {MAX_JSON_CHARACTERS} characters of JSON")
    return text

def $loads(answer):
    return $json.loads(answer[1]) if answer[0] else answer[1]

async def $await_call(number, name, arguments, line, raw):
    $state["unawaited"].pop(number, None)
    return $loads(await {HOST_CALL}(name, arguments, line, raw))

def $caller(line, raw=False):
    def call(name, arguments=None, **more):
        return $tool(name, line, raw)({{}} if arguments is None else arguments, **more)
    return call

def $tool(name, line, raw=False):
    def tool(*given, **named):
        if $len(given) > 1 or (given and not $isinstance(given[0], $dict)):
            raise TypeError("a tool takes its arguments by name, as in shop__get_order(id=7)")
        arguments = $dumps({{**given[0], **named}} if given else named, "a call's arguments")
        number = $state["calls"] = $state["calls"] + 1
        $state["unawaited"][number] = line
        return $await_call(number, $str(name)[:200], arguments, line, raw)
    return tool

def $reader(line):
    def saved(id, n=None):
        return $loads({HOST_SAVED}($dumps({{"id": id, "call": n}}, "an id"), line))
    return saved

def $finish(value):
    text = $dumps(value, "the returned value")
    for line in $state["unawaited"].values():
        raise RuntimeError(f"the call on line {{line}} did not run, because it was never awaited")
    return text

def $bounded_print(*values, sep=" ", end="\\n", file=None, flush=False):
    room = {MAX_PRINTED_CHARACTERS} - $state["printed"]
    if room > 0:
        text = sep.join([$str(value) for value in values]) + end
        $state["printed"] += $len(text)
        $print(text if $len(text) < room else text[:room] + "... (the rest is not kept)", end="")

$iter = iter
""".replace("$", PREFIX)

# Members of modules that Monty lacks or has only in part. Each is defined only for a script that uses it.
_STAND_INS = {
    "asyncio.gather": """
def $gather(*awaitables, return_exceptions=False):
    import asyncio
    async def caught(awaitable):
        try:
            return await awaitable
        except Exception as error:
            return error
    return asyncio.gather(*([caught(each) for each in awaitables] if return_exceptions else awaitables))
""",
    # Many Python servers answer with a repr. The text is an upstream's, so only literal tokens reach eval.
    "ast.literal_eval": r"""
$eval = eval
def $literal_eval(text):
    import re
    token = r"b?'(?:[^'\\\n]|\\.)*'|" + r'b?"(?:[^"\\\n]|\\.)*"|'
    token += r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?|True|False|None|[\[\]{}(),:]"
    if re.sub(token, "", text).strip():
        raise ValueError("the text is not a Python literal")
    return $eval(" ".join(re.findall(token, text)))
""",
    "collections.OrderedDict": "$OrderedDict = $dict\n",
    "io.StringIO": """
def $StringIO(text=None, newline=None):
    if text is None:
        raise TypeError("StringIO can only be read here. Collect lines in a list, and join them")
    return $iter([line + "\\n" for line in text.removesuffix("\\n").split("\\n")] if text else [])
""",
    "operator.itemgetter": """
def $itemgetter(*keys):
    return lambda item: item[keys[0]] if $len(keys) == 1 else (*[item[key] for key in keys],)
""",
    "re.sub": """
def $sub(pattern, repl, string, count=0, flags=0):
    import re
    pattern = re.compile(pattern, flags) if $isinstance(pattern, $str) else pattern
    if $isinstance(repl, $str):
        return pattern.sub(repl, string, count)
    pieces, end = [], 0
    for match in $list(pattern.finditer(string))[: count or None]:
        pieces += [string[end : match.start()], repl(match)]
        end = match.end()
    return "".join(pieces) + string[end:]
""",
    "urllib.parse.quote": """
def $quote(string, safe="/"):
    return "".join([
        each if each.isascii() and (each.isalnum() or each in "_.-~" + safe)
        else "".join([f"%{byte:02X}" for byte in each.encode()])
        for each in string
    ])
""",
}
STAND_INS = {path: source.replace("$", PREFIX) for path, source in _STAND_INS.items()}
