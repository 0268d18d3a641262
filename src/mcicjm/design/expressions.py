"""The Python-like expressions inside formulas, interpreted and never executed.

Only the syntax and functions listed here mean anything, so a formula from a saved fit cannot run
code, and no name is ever taken from the caller's variables.
"""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from scipy import special

from mcicjm.design.splines import learn_knots, natural_spline
from mcicjm.errors import ModelError, first_few, suggest

if TYPE_CHECKING:
    from mcicjm.design.frames import Frame

_LONGEST = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.UAdd: operator.pos, ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip
_FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    **{
        name: (1, getattr(np, name))
        for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "square", "sin", "cos")
    },
    "I": (1, np.asarray), "expit": (1, special.expit), "logit": (1, special.logit),
    "minimum": (2, np.minimum), "maximum": (2, np.maximum), "where": (3, np.where),
}  # fmt: skip


def _finite(x: np.ndarray) -> np.ndarray:
    if np.isfinite(x).sum() < 2:
        raise ModelError("it needs finite values that vary. Check for a logarithm of 0 or less.")
    return x[np.isfinite(x)]


def _center(state: dict[str, Any], x: np.ndarray) -> np.ndarray:
    if not state:
        state["mean"] = float(_finite(x).mean())
    return x - state["mean"]


def _standardize(state: dict[str, Any], x: np.ndarray) -> np.ndarray:
    if not state:
        state.update(mean=float(_finite(x).mean()), sd=float(_finite(x).std(ddof=1)))
    return (x - state["mean"]) / state["sd"]


def _ns(
    state: dict[str, Any], x: np.ndarray, df: Any = None, knots: Any = None, boundary: Any = None
) -> np.ndarray:
    return natural_spline(x, state["knots"], state["boundary"])


# These remember what they learn from the data that a model is fitted on.
_TRANSFORMS: dict[str, Callable[..., np.ndarray]] = {
    "center": _center, "standardize": _standardize, "scale": _standardize, "ns": _ns,
}  # fmt: skip
_OUTERMOST = ("C", "offset", "strata", "random", "onset")
_INSTEAD = {
    **dict.fromkeys(["bs", "cr", "rcs", "s", "pspline"], "For a spline, write ns(x, df=3)."),
    **dict.fromkeys(["factor", "as_factor"], "For categories, write C(x)."),
    "poly": "For a polynomial, write x + I(x**2).",
    "ifelse": "Write where(condition, a, b).",
    "Q": 'To quote a column, write Q("my column").',
}
OPERATORS = ("value", "change", "slope", "area", "average")


def parse(code: str) -> ast.expr:
    if len(code) > _LONGEST:
        raise ModelError(f"A term of a formula may have {_LONGEST} characters, not {len(code)}.")
    try:
        return ast.parse(code.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ModelError(
            f'The term {code!r} cannot be read. Write a column with spaces as Q("my column").'
        ) from None


def called(node: ast.AST) -> str | None:
    """The name of the function that a node calls, without any ``np.`` before it."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(ast.Name(id="np" | "numpy"), name)):
            return name
    return None


def variable_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Call(ast.Name(id="Q"), [ast.Constant(str(name))], []):
            return name
    return None


class Expression:
    """A checked expression. ``variables`` are read row by row, ``stepped`` as step functions."""

    def __init__(self, code: str, tree: ast.expr | None = None) -> None:
        self.code, self.tree = code, tree or parse(code)
        self.variables: list[str] = []
        self.stepped: list[str] = []
        self.functions: list[str] = []
        #: For a step function that states one, its value before the first record.
        self.before: dict[str, ast.expr] = {}
        self._check(self.tree)

    def _refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"In the term {self.code!r}: {reason}")

    def _check(self, node: ast.AST) -> None:
        if (name := variable_name(node)) is not None:
            self.variables += [name] * (name not in self.variables)
            return
        children: list[ast.expr] = []
        match node:
            case ast.Constant(int(number)) if number > 1e300:
                self._refuse("that number is too large.")
            case ast.Constant(int() | float() | str()):
                pass
            case ast.Compare(ops=[_, _, *_]) | ast.BoolOp():
                self._refuse("put each comparison in brackets, as in I((x > 1) & (x < 2)).")
            case ast.BinOp(op=ast.BitXor()):
                self._refuse("^ is not a power here. Write I(x**2).")
            case ast.BinOp(left, ast.BitOr(), right) if not isinstance(right, ast.Compare):
                self._refuse("| joins comparisons, as in I((x < 1) | (x > 2)).")
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                children = [left, right]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                children = [operand]
            case ast.Call() if called(node):
                children = self._check_call(node)
            case ast.Call(func=ast.Attribute()):
                self._refuse("methods are not allowed. For x - x.mean(), write center(x).")
            case ast.Attribute():
                self._refuse(f'write a column with a dot in its name as Q("{ast.unparse(node)}").')
            case _:
                self._refuse(f"{ast.unparse(node)!r} is not allowed in a formula.")
        for child in children:
            self._check(child)

    def _check_call(self, node: ast.Call) -> list[ast.expr]:
        name = str(called(node))
        self.functions.append(name)
        if name == "step":
            others = {keyword.arg for keyword in node.keywords} - {"before"}
            if len(node.args) != 1 or others or not (column := variable_name(node.args[0])):
                self._refuse(
                    "step() takes one column, and perhaps its value before the first record, as "
                    "in step(dose, before=0). Transform it outside: log(step(dose))."
                )
            self.stepped.append(column)
            if node.keywords:
                self.before[column] = node.keywords[0].value
            return [keyword.value for keyword in node.keywords]
        if name in _TRANSFORMS:
            try:
                args, options = constants(node)
                inspect.signature(_TRANSFORMS[name]).bind({}, node.args[0], *args, **options)
            except (TypeError, IndexError):
                valid = list(inspect.signature(_TRANSFORMS[name]).parameters)[1:]
                self._refuse(f"the arguments of {name}() are {', '.join(valid)}.")
            return node.args[:1]
        if name in (*_OUTERMOST, *OPERATORS):
            self._refuse(
                f"{name}() cannot stand inside this expression. For the square of a link to a "
                "marker, write square(value(y)); a link may also be put in exp(), expit() or "
                "abs(). Multiply two different terms with ':'."
            )
        if name not in _FUNCTIONS:
            known = [*_FUNCTIONS, *_TRANSFORMS, "Q", "step", *_OUTERMOST, *OPERATORS]
            advice = _INSTEAD.get(name) or suggest(name, known)
            self._refuse(f"there is no such function {name}(). {advice}")
        if node.keywords or len(node.args) != _FUNCTIONS[name][0]:
            self._refuse(f"{name}() takes {_FUNCTIONS[name][0]} unnamed argument(s).")
        return node.args

    def evaluate(self, frame: Frame, state: dict[str, Any], node: ast.expr | None = None) -> Any:
        """Its value for each row: floats, a matrix of floats, or an object array of labels."""
        try:
            with np.errstate(all="ignore"):
                value = np.asarray(self._value(node or self.tree, frame, state))
        except ModelError as error:
            self._refuse(str(error))
        except TypeError:
            self._refuse(
                "this needs one column of numbers, but got categories or a spline. For a column "
                'of labels, write it alone or compare it, as in I(sex == "f").'
            )
        value = value.astype(object if value.dtype.kind in "OU" else float, copy=False)
        return np.broadcast_to(value, (len(frame), *value.shape[1:]))

    def _value(self, node: ast.expr, frame: Frame, state: dict[str, Any]) -> Any:
        def value(child: ast.expr) -> Any:
            return self._value(child, frame, state)

        if (name := variable_name(node)) is not None:
            return frame.get(name)
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Constant(int(number) | float(number)):
                return np.float64(number)
            case ast.BinOp(left, op, right):
                return (
                    _OPERATORS[type(op)](*(_numbers(value(side)) for side in (left, right))) * 1.0
                )
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](_numbers(value(operand)))
            case ast.Compare(left, [op], [right]):
                return _compare(op, value(left), value(right), frame, node)
        assert isinstance(node, ast.Call)
        name = str(called(node))
        if name == "step":
            return frame.step(
                str(variable_name(node.args[0])), *(value(k.value) for k in node.keywords)
            )
        if name in _TRANSFORMS:
            x, memory = _numbers(value(node.args[0])), state.setdefault(ast.unparse(node), {})
            args, options = constants(node)
            if name == "ns" and not memory:
                table, x = frame.table, np.broadcast_to(x, len(frame))
                clock = table.clock if variable_name(node.args[0]) == table.time_name else None
                memory |= learn_knots(x, table.subject[frame.case], clock, *args, **options)
            return _TRANSFORMS[name](memory, x, *args, **options)
        return _FUNCTIONS[name][1](*(_numbers(value(argument)) for argument in node.args))

    def switches(self) -> Iterator[ast.expr]:
        """Differences at whose zeros the expression jumps or has a corner."""
        for node in ast.walk(self.tree):
            match node:
                case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
                    yield ast.BinOp(left, ast.Sub(), right)
                case ast.Call(args=[left, right]) if called(node) in ("minimum", "maximum"):
                    yield ast.BinOp(left, ast.Sub(), right)
                case ast.Call(args=[inner]) if called(node) == "abs":
                    yield inner


def constants(node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call after its first, which must be written out."""
    try:
        options = {str(option.arg): ast.literal_eval(option.value) for option in node.keywords}
        return [ast.literal_eval(argument) for argument in node.args[1:]], options
    except (ValueError, TypeError):
        raise ModelError(
            f"In {ast.unparse(node)!r}: options must be written out, as in knots=[1, 3]. "
            "To use a variable's value, build the formula with an f-string."
        ) from None


def _numbers(value: Any) -> Any:
    if np.asarray(value).dtype.kind in "OU" or np.ndim(value) > 1:
        raise TypeError
    return value


def _compare(op: ast.cmpop, left: Any, right: Any, frame: Frame, node: ast.Compare) -> np.ndarray:
    if isinstance(op, ast.Eq | ast.NotEq) and isinstance(left, str) and np.ndim(right):
        return _compare(op, right, left, frame, ast.Compare(node.comparators[0], [op], []))
    if isinstance(op, ast.Eq | ast.NotEq) and np.asarray(left).dtype.kind in "OU":
        # A misspelt label would otherwise match no row, silently.
        column = node.left
        if isinstance(column, ast.Call) and called(column) == "step":
            column = column.args[0]
        name = variable_name(column)
        labels = frame.table.kinds[name].levels if name else ()
        if np.ndim(right) == 0 and right not in labels:
            raise ModelError(f"{name} has no level {first_few([right])}. {suggest(right, labels)}")
        unknown = np.equal(left, None) | np.equal(right, None)  # type: ignore[call-overload]
    else:
        unknown = np.isnan(_numbers(left)) | np.isnan(_numbers(right))
    return np.where(unknown, np.nan, _OPERATORS[type(op)](left, right))
