"""Finds each wait in a module's source, and swaps in code without it."""

import ast
import contextlib
import functools
import importlib
import inspect
import types
from dataclasses import dataclass

# A statement that calls one of these, or hands it to the context, waits or makes later work wait.
WAITS = {
    *("wait", "synchronize", "drain", "confirm", "keep", "wait_for", "note", "_note_step"),
    *("hold_back_native_scopes", "_note_kernels_of", "_finish_step", "finish_if_exported"),
    *("prepare_for_host", "eventRecord", "eventSynchronize"),
    *("streamWaitEvent", "streamSynchronize", "deviceSynchronize"),
}
# Calls that ask if work has ended, and the answer that says it has.
QUESTIONS = {"is_idle": True, "_is_reusable_on": True, "eventQuery": 0}


@dataclass(frozen=True)
class Mutant:
    """The function `name` of `module`, less the wait that is its `position`th node."""

    module: str
    name: str
    position: int
    text: str

    def __str__(self):
        return f"{self.module.rpartition('.')[2]}.{self.name}: {self.text}"

    @contextlib.contextmanager
    def applied(self):
        function = module = importlib.import_module(self.module)
        tree = ast.parse(_source(self.module))
        wait = list(ast.walk(dict(_functions(tree))[self.name]))[self.position]
        tree = ast.fix_missing_locations(_Remover(wait).visit(tree))
        code = compile(tree, module.__file__, "exec")
        for part in self.name.split("."):
            function = getattr(function, part)
            (code,) = [
                c for c in code.co_consts if isinstance(c, types.CodeType) and c.co_name == part
            ]
        function = inspect.unwrap(function)
        original, function.__code__ = function.__code__, code
        try:
            yield
        finally:
            function.__code__ = original


def mutants_of(module):
    tree = ast.parse(_source(module))
    return [
        Mutant(module, name, position, ast.unparse(node))
        for name, function in _functions(tree)
        for position, node in enumerate(ast.walk(function))
        if _without_wait(node)
    ]


@functools.cache
def _source(module):
    """Read once, so that an edit during the run cannot move the waits."""
    return inspect.getsource(importlib.import_module(module))


class _Remover(ast.NodeTransformer):
    def __init__(self, wait):
        self._wait = wait

    def visit(self, node):
        return _without_wait(node) if node is self._wait else self.generic_visit(node)


def _without_wait(node):
    """Return what takes the place of `node` if it is a wait, or else None."""
    match node:
        case ast.Expr(ast.Call(function, arguments)):
            if WAITS & set(map(_name, [function, *arguments[:1]])):
                return ast.Pass()
        case ast.keyword("wait", value) if ast.unparse(value) != "False":
            return ast.keyword("wait", ast.Constant(False))
        case ast.Call(function) if _name(function) in QUESTIONS:
            return ast.Constant(QUESTIONS[_name(function)])
        case ast.Compare(ast.Attribute(ast.Name("newest"), "pending")):
            return ast.Constant(True)
        case ast.Assign([ast.Attribute(attr="exported")], ast.Constant(True)):
            return ast.Pass()
        case ast.Assign([ast.Attribute(attr="pending")], ast.Dict([_, *_])):
            return ast.Pass()
    return None


def _name(node):
    return ast.unparse(node).rpartition(".")[2]


def _functions(scope, prefix=""):
    for node in scope.body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{node.name}.")
