"""Python can compile the jump that repeats a loop as if it lay outside the enclosing block.

Ctrl-C on that jump then skips `finally` and `__exit__` (CPython issue 130279). Which loops are hit
depends on the version. The cure is to move the loop into a function of its own.
"""

import ast
import dis
import sys
import types

from tests.support.processes import ROOT

SOURCES = [*ROOT.glob("storage_core/**/*.py"), *ROOT.glob("backends/*/storage_core_*/*.py")]


def must_clean_up(node):
    """A context manager that is a generator cleans up anyway, once it is dropped."""
    if isinstance(node, ast.With):
        return any(ast.unparse(item).endswith("lock") for item in node.items)
    if isinstance(node, ast.Try):
        caught = [ast.unparse(handler.type) for handler in node.handlers]
        return bool(node.finalbody) or "BaseException" in caught
    return False


def handler_at(bytecode, offset):
    return next((e.target for e in bytecode.exception_entries if e.start <= offset < e.end), None)


def lines_that_escape(code, blocks):
    bytecode = dis.Bytecode(code)
    lines = {one.offset: one.positions.lineno or 0 for one in bytecode}
    for jump in bytecode:
        if "JUMP_BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname:
            # Older versions handle a signal after the jump, as if just before its target.
            offset = jump.offset if sys.version_info >= (3, 13) else jump.argval - 2
            line = lines[jump.argval]
            if handler_at(bytecode, offset) is None and any(
                code.co_firstlineno < block.lineno < line <= block.body[-1].end_lineno
                for block in blocks
            ):
                yield line
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from lines_that_escape(constant, blocks)


def escapes(text):
    blocks = list(filter(must_clean_up, ast.walk(ast.parse(text))))
    return sorted(set(lines_that_escape(compile(text, "source", "exec"), blocks)))


def test_no_loop_lets_an_interrupt_skip_a_lock_or_a_clean_up():
    found = {path: escapes(path.read_text(encoding="utf-8")) for path in SOURCES}
    assert len(found) > 100
    assert {path: lines for path, lines in found.items() if lines} == {}
