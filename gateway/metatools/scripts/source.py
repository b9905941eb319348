"""Checks a script before anything runs, and rewrites the everyday Python that Monty lacks.

Whatever can be seen to fail is refused here, with what to write instead, because a script that fails half way
has already made calls.
"""

import ast
import builtins
import re
import textwrap
import warnings
from dataclasses import dataclass
from types import MethodDescriptorType
from typing import NoReturn

from gateway.metatools.scripts.prelude import PREFIX, PRELUDE, STAND_INS

# The modules that Monty has. A script that uses one without importing it gets the import.
MODULES = (
    *("asyncio", "base64", "binascii", "bisect", "collections", "copy", "csv", "dataclasses", "datetime"),
    *(
        "decimal",
        "fnmatch",
        "functools",
        "hashlib",
        "itertools",
        "json",
        "math",
        "os",
        "pathlib",
        "posixpath",
    ),
    *("random", "re", "statistics", "sys", "time", "typing", "unicodedata"),
)
NO_OUTSIDE = "A script has no files, network or environment; call a tool for those."

_RENAMED = "_in_comprehension"
_FILE_NAME = "<script>"
_FENCED = re.compile(r"\s*```\w*[ \t]*(\n.*?)```\s*", re.DOTALL)
_STOOD_IN_FOR = {path.partition(".")[0] for path in STAND_INS} - set(MODULES)  # Their imports are dropped.
_NO_SEMAPHORE = "Leave it out: gathered calls are queued for you."
_INSTEAD = {
    **dict.fromkeys(("eval", "exec", "compile"), "Write the code itself, or use json.loads."),
    **dict.fromkeys(
        ("globals", "locals", "vars", "dir", "help"), "Use a dict, and print(list(d)) for its keys."
    ),
    **dict.fromkeys(("exit", "quit", "sys.exit"), "Write return."),
    **dict.fromkeys(("open", "input", "socket", "subprocess", "requests", "httpx", "aiohttp"), NO_OUTSIDE),
    **dict.fromkeys(("asyncio.Semaphore", "asyncio.BoundedSemaphore"), _NO_SEMAPHORE),
    **dict.fromkeys(("asyncio.TaskGroup", "asyncio.as_completed", "asyncio.wait"), "Use asyncio.gather."),
    **{word: f"Write {meant}." for word, meant in (("true", "True"), ("false", "False"), ("null", "None"))},
    "ToolError": "A failed call raises RuntimeError.",
    "callable": "Use isinstance.",
    "heapq": "Use sorted(items)[:n].",
    "ast": "Only ast.literal_eval is.",
    "io": "Only io.StringIO(text) is.",
    "operator": "Write a lambda.",
    "urllib": f"Only urllib.parse.quote is. {NO_OUTSIDE}",
    "uuid": "Use f'{random.getrandbits(128):032x}'.",
}
_TAKE_A_FUNCTION_FIRST = {"map", "filter", "reduce", "starmap", "takewhile", "dropwhile", "filterfalse"}
_TAKE_A_KEY = {"sorted", "sort", "min", "max", "groupby"}
_TYPES: dict[str, type] = {"str": str, "dict": dict, "list": list, "set": set}
_CALLERS = {"call": "", "call_raw": ", True"}
_BUILTINS = {*dir(builtins), "__name__"}

warnings.filterwarnings("ignore", module=_FILE_NAME)  # Such as for "\d", which Monty takes as Python does.


class InvalidScript(Exception):
    """A script cannot work, and nothing has run."""

    def __init__(self, message: str, line: int | None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(slots=True)
class Script:
    """A script as the model wrote it, and as Monty is to run it."""

    text: str
    prelude: str
    body: str
    tools: dict[str, int]  # The tools that it names, each with the first line that does.
    tree: ast.Module  # It is rewritten, but its nodes keep their places in ``text``.

    @property
    def code(self) -> str:
        return self.prelude + self.body

    def line_of(self, line: int, column: int) -> int | None:
        """The line of ``text`` for a place in ``code``, which counts from 1. The prelude has none."""
        line -= self.prelude.count("\n")
        pairs = zip(ast.walk(ast.parse(self.body)), ast.walk(self.tree), strict=False)
        on_line = [
            (abs(written.col_offset + 1 - column), original.lineno)
            for written, original in pairs
            if isinstance(written, ast.expr | ast.stmt) and isinstance(original, ast.expr | ast.stmt)
            if written.lineno == line
        ]
        return min(on_line)[1] if on_line else None

    def line_at(self, offset: int) -> int | None:
        """The same for a place in ``code`` that is given in bytes."""
        before = self.code.encode()[:offset]
        return self.line_of(before.count(b"\n") + 1, offset - before.rfind(b"\n"))

    def about_name(self, name: str, refusal: str) -> str:
        """Explain why a name that was taken for a tool's is refused."""
        if re.search(rf"\b{re.escape(name)}-\w", self.text):
            return f"{refusal} In a tool's name, write _ for -."
        is_called = re.search(rf"\b{re.escape(name)}['\"(]", self.text)
        if "__" in name or "directly" in refusal:
            return refusal
        return f"The name {name[:100]} is not defined." + (f" {refusal}" if is_called else "")


def plain_text(text: str) -> str:
    """A script without a Markdown fence around it or indentation before it. Its lines keep their numbers."""
    text = text.removeprefix("\ufeff")
    fenced = _FENCED.fullmatch(text)
    text = fenced[1] if fenced else text
    return textwrap.dedent(text) if text.lstrip("\r\n")[:1] in (" ", "\t") else text


def prepare(text: str) -> Script:
    """Raises ``InvalidScript``."""
    try:
        tree = ast.parse(text, _FILE_NAME)
        _rename_shadowing_variables(tree)
        rewriter = _Rewriter(tree)
        tree = ast.fix_missing_locations(rewriter.visit(tree))
        prelude = PRELUDE + "".join(STAND_INS[path] for path in rewriter.stand_ins)
        return Script(text, prelude, ast.unparse(tree), rewriter.tools, tree)
    except SyntaxError as error:
        advice = (
            "Inside an f-string's braces, use other quotes than around it." if "f-string" in error.msg else ""
        )
        raise InvalidScript(
            f"SyntaxError: {error.msg}. {advice or 'A script is Python.'}", error.lineno
        ) from None
    except (RecursionError, MemoryError):
        raise InvalidScript("The script is nested too deeply. Split it into statements.", None) from None
    except ValueError as error:
        raise InvalidScript(f"The script cannot be read: {error}.", None) from None


class _Rewriter(ast.NodeTransformer):
    """Rewrites one script. A name that the script never binds, and Python does not have, is a tool's."""

    def __init__(self, tree: ast.Module) -> None:
        self.tools: dict[str, int] = {}
        self.stand_ins: set[str] = set()
        nodes = list(ast.walk(tree))
        for node in nodes:
            if any(name.startswith(PREFIX) for name in [getattr(node, "id", ""), *_names_bound_by(node)]):
                raise InvalidScript(
                    f"Names that start with {PREFIX} are reserved.", getattr(node, "lineno", None)
                )
        self._bound = {name for node in nodes for name in _names_bound_by(node)}
        self._imported = {
            alias.name.partition(".")[0]
            for node in nodes
            if isinstance(node, ast.Import)
            for alias in node.names
        }
        self._coroutines = {node.name for node in nodes if isinstance(node, ast.AsyncFunctionDef)}
        self._used: set[str] = set()
        self._missing_imports: set[str] = set()
        self._in_function = False

    def visit_Module(self, node: ast.Module) -> ast.Module:
        node.body = _returning_last_value(node.body)
        main = next((each for each in node.body if getattr(each, "name", "") == "main"), None)
        self.generic_visit(node)
        if main and "main" not in self._used:
            _refuse("main() is never called. End with: return await main()", main)
        node.body[:0] = [ast.Import([ast.alias(name)]) for name in sorted(self._missing_imports)]
        return node

    def visit_Return(self, node: ast.Return) -> ast.Return:
        self.generic_visit(node)
        if not self._in_function:
            node.value = _filled(f"{PREFIX}finish(A)", node, A=node.value or ast.Constant(None))
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        outer, self._in_function = self._in_function, True
        self.generic_visit(node)
        self._in_function = outer
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = node.id
        self._used.add(name)
        if name in self._bound:
            return node
        if name in _INSTEAD:
            _refuse_missing(name, node)
        if name in _CALLERS:
            return _filled(f"{PREFIX}caller({node.lineno}{_CALLERS[name]})", node)
        if name in ("saved", "print"):
            return _filled(
                f"{PREFIX}reader({node.lineno})" if name == "saved" else f"{PREFIX}bounded_print", node
            )
        if name in MODULES:
            self._missing_imports.add(name)
        elif name not in _BUILTINS:
            self.tools.setdefault(name, node.lineno)
            return _filled(f"{PREFIX}tool({name!r}, {node.lineno})", node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        path = _dotted(node)
        owner = path.partition(".")[0]
        if not owner or (owner in self._bound and owner not in self._imported):
            return self.generic_visit(node)
        if path in STAND_INS:
            return self._stand_in(path, node)
        if path in _INSTEAD or owner in _STOOD_IN_FOR:
            _refuse_missing(path, node)
        if isinstance(getattr(_TYPES.get(owner), node.attr, None), MethodDescriptorType):  # As in str.lower.
            return _filled(f"lambda self, *rest, **named: self.{node.attr}(*rest, **named)", node)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        first = node.args[0] if node.args else None
        if self._is_free(node.func, *_CALLERS) and isinstance(first, ast.Constant):
            self.tools.setdefault(str(first.value), node.lineno)
        self.generic_visit(node)
        if name in _TAKE_A_FUNCTION_FIRST and node.args:
            node.args[0] = _as_function(node.args[0])
        for keyword in node.keywords:
            if keyword.arg == "key" and name in _TAKE_A_KEY:
                keyword.value = _as_function(keyword.value)
        return node

    def visit_Await(self, node: ast.Await) -> ast.AST:
        is_saved = isinstance(node.value, ast.Call) and self._is_free(node.value.func, "saved")
        self.generic_visit(node)
        return node.value if is_saved else node  # It works with await and without.

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        called = getattr(node.value.func, "id", None) if isinstance(node.value, ast.Call) else None
        if self._calls_tool(node.value) or called in self._coroutines:
            _refuse("A call runs only when it is awaited. Write await before it.", node)
        return self.generic_visit(node)

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        if isinstance(node.value, ast.GeneratorExp):  # All of it is used, as in gather(*(...)).
            node.value = ast.copy_location(ast.ListComp(node.value.elt, node.value.generators), node.value)
        return self.generic_visit(node)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.expr:
        """Monty works a generator expression out in full, so any() or next() would not stop its calls."""
        if any(isinstance(each, ast.Await) or self._calls_tool(each) for each in _repeated_in(node)):
            _refuse("A call cannot stand in a generator expression. Use a for loop, or a list [...].", node)
        self.generic_visit(node)
        return _filled(f"{PREFIX}iter(A)", node, A=ast.ListComp(node.elt, node.generators))

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        self.generic_visit(node)
        statements: list[ast.stmt] = []
        for target in node.targets:
            if isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Slice):
                statements.append(ast.Expr(_filled("A.pop(B)", node, A=target.value, B=target.slice)))
            elif isinstance(target, ast.Subscript) and getattr(target.slice, "step", None):
                _refuse("del takes no slice with a step. Build a new list of the items to keep.", node)
            elif isinstance(target, ast.Subscript | ast.Name):
                statements.append(
                    ast.Assign([target], _filled("None" if isinstance(target, ast.Name) else "[]", node))
                )
            else:
                _refuse("del takes a name, d[key] or items[a:b].", node)
        return [ast.copy_location(each, node) for each in statements]

    def visit_Import(self, node: ast.Import) -> ast.stmt:
        node.names = [
            alias for alias in node.names if alias.name.partition(".")[0] not in _STOOD_IN_FOR or alias.asname
        ]
        for alias in node.names:
            _check_module(alias.name, node)
        return node if node.names else ast.copy_location(ast.Pass(), node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            if (path := f"{node.module}.{alias.name}") in STAND_INS:
                target = ast.Name(alias.asname or alias.name, ast.Store())
                statements.append(ast.Assign([target], self._stand_in(path, node)))
            elif path in _INSTEAD:
                _refuse_missing(path, node)
            elif node.module != "__future__":
                _check_module(node.module or ".", node)
                statements.append(ast.ImportFrom(node.module, [alias], 0))
        return [ast.copy_location(each, node) for each in statements]

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if any(
            not isinstance(base, ast.Name) or base.id not in {"object", *self._bound} for base in node.bases
        ):
            _refuse(
                "A class cannot extend a built-in one. Raise ValueError or RuntimeError, or use a dict.", node
            )
        return self.generic_visit(node)

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> NoReturn:
        _refuse("yield is not available. Append to a list, and return that.", node)

    visit_YieldFrom = visit_Yield

    def _stand_in(self, path: str, node: ast.AST) -> ast.expr:
        self.stand_ins.add(path)
        return _filled(PREFIX + path.rpartition(".")[2], node)

    def _is_free(self, node: ast.AST, *names: str) -> bool:
        return isinstance(node, ast.Name) and node.id in names and node.id not in self._bound

    def _calls_tool(self, node: ast.AST) -> bool:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return False
        name = node.func.id
        return name not in self._bound and name not in _BUILTINS and (name in _CALLERS or "__" in name)


def _rename_shadowing_variables(tree: ast.Module) -> None:
    """Outside a function, Monty reads ``[id for id in ids]`` as the builtin ``id``, and gives wrong data."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            continue
        targets = [each for generator in node.generators for each in ast.walk(generator.target)]
        if names := _BUILTINS & {name for each in targets for name in _names_bound_by(each)}:
            repeated = _repeated_in(node)
            for each in repeated.difference(*map(_parameters_used_in, repeated)):
                if isinstance(each, ast.Name) and each.id in names:
                    each.id += _RENAMED


def _parameters_used_in(node: ast.AST) -> list[ast.Name]:
    """A lambda's parameters keep their names, since a call may give them by name."""
    if not isinstance(node, ast.Lambda):
        return []
    own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    return [each for each in ast.walk(node.body) if isinstance(each, ast.Name) and each.id in own]


def _repeated_in(node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> set[ast.AST]:
    """A comprehension's nodes, less those of its first iterable, which is worked out once, outside it."""
    return set(ast.walk(node)) - set(ast.walk(node.generators[0].iter))


def _names_bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    # Functions, classes, parameters, `except ... as` and the captures of `match`.
    fields = ("arg",) if isinstance(node, ast.arg) else ("name", "rest")
    return [name for field in fields if isinstance(name := getattr(node, field, None), str)]


def _returning_last_value(body: list[ast.stmt]) -> list[ast.stmt]:
    """A script that has no ``return`` gives its last expression, or a last assignment to ``result``."""
    last = body[-1] if body else ast.Pass()
    if isinstance(last, ast.If) and ast.unparse(last.test) == "__name__ == '__main__'":
        return _returning_last_value(body[:-1] + last.body)
    if isinstance(last, ast.Expr):
        return [*body[:-1], ast.copy_location(ast.Return(last.value), last)]
    is_result = isinstance(last, ast.Assign) and getattr(last.targets[0], "id", "") == "result"
    ending = ast.Return(ast.Name("result", ast.Load()) if is_result else None)
    return [*body, ast.fix_missing_locations(ast.copy_location(ending, last))]


def _dotted(node: ast.expr) -> str:
    """Such as ``urllib.parse.quote``. It starts with a dot if the attributes are not those of a name."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _as_function(node: ast.expr) -> ast.expr:
    """Monty can call a method such as ``d.get``, but cannot pass it on."""
    if not isinstance(node, ast.Attribute):
        return node
    return _filled(f"(lambda self: lambda *given: self.{node.attr}(*given))(A)", node, A=node.value)


def _filled(template: str, place: ast.AST, **parts: ast.expr) -> ast.expr:
    """An expression at the same place as a node, with ``parts`` for the capitals in its template."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return parts.get(node.id, node)

    expression = ast.parse(template, mode="eval").body
    for node in ast.walk(expression):
        ast.copy_location(node, place)
    filled: ast.expr = Filler().visit(expression)
    return filled


def _check_module(name: str, node: ast.stmt) -> None:
    if (top := name.partition(".")[0]) not in MODULES:
        _refuse_missing(top, node)


def _refuse_missing(name: str, node: ast.expr | ast.stmt) -> NoReturn:
    advice = (
        _INSTEAD.get(name) or _INSTEAD.get(name.partition(".")[0]) or f"The modules are {', '.join(MODULES)}."
    )
    _refuse(f"{name} is not available. {advice}", node)


def _refuse(message: str, node: ast.expr | ast.stmt) -> NoReturn:
    raise InvalidScript(message, node.lineno)
