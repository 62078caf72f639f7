"""Operations on single numbers, with XLA's answers where C++ gives none."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmh.capture.program import Op, Type
from jaxmh.fusion.arrays import Values, computed
from jaxmh.fusion.source import Source, Unsupported, c_type, literal

_FUNCTION_WORK, _DIVISION_WORK = 20, 8

_FUNCTIONS = {"erf_inv": "erfinv", "rsqrt": "rsqrt"} | {
    name: name
    for name in (
        *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf"),
        *("erfc", "exp", "exp2", "expm1", "lgamma", "log", "log1p", "log2", "nextafter", "sin"),
        *("sinh", "sqrt", "tan", "tanh"),
    )
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# In these forms T is the type of the first operand, U and S its unsigned and signed twins, W an
# unsigned type in which it wraps, and N its bits.
_ANY = {name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()} | {
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "sign": "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}",
}
_REAL = {name: f"{function}({{all}})" for name, function in _FUNCTIONS.items()} | {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rem": "fmod({0}, {1})",
    "pow": "pow({0}, ({T}){1})",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "ceil": "ceil({0})",
    "floor": "floor({0})",
    "fma": "fma({all})",
    "is_finite": "isfinite({0})",
    "logistic": "1 / (1 + exp(-{0}))",
}
_WHOLE = {
    "add": "({W}){0} + ({W}){1}",
    "sub": "({W}){0} - ({W}){1}",
    "mul": "({W}){0} * ({W}){1}",
    "div": "{1} == 0 ? ({T})-1 : {1} < 0 && {1} == ({T})-1 ? ({T})-({W}){0} : {0} / {1}",
    "rem": "{1} == 0 ? {0} : {1} < 0 && {1} == ({T})-1 ? 0 : {0} % {1}",
    "neg": "-({W}){0}",
    "abs": "{0} < 0 ? -({W}){0} : ({W}){0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shift_left": "({U}){1} < {N} ? ({W}){0} << {1} : 0",
    "shift_right_logical": "({U}){1} < {N} ? ({U}){0} >> {1} : 0",
    "shift_right_arithmetic": "({S}){0} >> (({U}){1} < {N} ? {1} : {N} - 1)",
    "population_count": "__popcll(({U}){0})",
    "clz": "__clzll(({U}){0}) - (64 - {N})",
    "mulhi": "(unsigned long long){0} * (unsigned long long){1} >> {N}",
}
_FLAGS = {name: _WHOLE[name] for name in ("and", "or", "xor")} | {"not": "!{0}"}
_FLAGS |= {"add": _FLAGS["or"], "mul": _FLAGS["and"]}
_FORMS = {"f": _ANY | _REAL, "i": _ANY | _WHOLE, "u": _ANY | _WHOLE, "b": _ANY | _FLAGS}

NAMES = {"add_any", "bitcast_convert_type", "convert_element_type", "integer_pow", "round"}
NAMES |= {"complex", "imag", "real", "select_n", "square", *_ANY, *_REAL, *_WHOLE}


def work_of(name: str) -> float:
    if name in _FUNCTIONS or name in ("pow", "logistic"):
        return _FUNCTION_WORK
    return _DIVISION_WORK if name in ("div", "rem") else 1


def expression(name: str, dtype: Any, *scalars: str) -> str:
    """For operands of this dtype."""
    form = _FORMS.get(getattr(dtype, "kind", "u"), {}).get(name)
    if form is None or (name == "mulhi" and dtype.itemsize == 8):
        raise Unsupported(f"it takes {name} of {dtype}")
    size = dtype.itemsize
    twins = {"U": f"u{size}", "S": f"i{size}", "W": f"u{max(size, 4)}"}
    types = {letter: c_type(np.dtype(twin)) for letter, twin in twins.items()}
    return form.format(*scalars, all=", ".join(scalars), T=c_type(dtype), N=8 * size, **types)


def applied(source: Source, name: str, dtype: Any, *scalars: str) -> str:
    """With a result of the operands' dtype."""
    return source.value(dtype, expression(name, dtype, *scalars), work_of(name))


def converted(source: Source, scalar: str, old: Any, new: Any) -> str:
    if old == new:
        return scalar
    if "c" in (old.kind, new.kind):
        raise Unsupported("it computes with complex numbers")
    if old.kind != "f" or new.kind not in "iu":
        return source.value(new, scalar)
    low, high = np.iinfo(new).min, np.iinfo(new).max
    beyond = f"{scalar} <= {literal(low, old)} ? {literal(low, new)} : "
    beyond += f"{scalar} >= {literal(high, old)} ? {literal(high, new)} : "
    return source.value(new, f"{scalar} != {scalar} ? 0 : {beyond}({c_type(new)}){scalar}")


def _power(source: Source, dtype: Any, base: str, exponent: int) -> str:
    if exponent < 0:
        one, power = literal(1, dtype), _power(source, dtype, base, -exponent)
        return applied(source, "div", dtype, one, power)
    if exponent < 2:
        return base if exponent else literal(1, dtype)
    root = _power(source, dtype, base, exponent // 2)
    square = applied(source, "mul", dtype, root, root)
    return applied(source, "mul", dtype, square, base) if exponent % 2 else square


def _scalar(source: Source, op: Op, dtypes: Sequence[Any], out: Any, scalars: list[str]) -> str:
    first, *others = scalars
    match op.name:
        case "convert_element_type":
            return converted(source, first, dtypes[0], out)
        case "bitcast_convert_type" if dtypes[0].itemsize == out.itemsize:
            return source.value(out, f"reread<{c_type(out)}>({first})", 0)
        case "complex":
            low, high = (f"(unsigned long long)reread<unsigned>({x})" for x in scalars)
            return source.value(out, f"{high} << 32 | {low}", 0)
        case "real" | "imag":
            shift = 32 * (op.name == "imag")
            return source.value(out, f"reread<float>((unsigned)({first} >> {shift}))", 0)
        case "integer_pow" | "square":
            return _power(source, out, first, op.params.get("y", 2))
        case "select_n":
            choices = "".join(f"{first} <= {n} ? {x} : " for n, x in enumerate(others[:-1]))
            return source.value(out, choices + others[-1], len(others) - 1)
        case "round":
            away = op.params["rounding_method"] == 0
            return source.value(out, f"{'round' if away else 'rint'}({first})")
        case "add" | "add_any" | "mul":
            pairs = zip(scalars, dtypes, strict=True)
            scalars = [converted(source, x, dtype, out) for x, dtype in pairs]
            return applied(source, op.name.removesuffix("_any"), out, *scalars)
    return source.value(out, expression(op.name, dtypes[0], *scalars), work_of(op.name))


def elementwise(source: Source, op: Op, out: Type, *arrays: Values) -> Values:
    dtypes = [array.dtype for array in arrays]
    return computed(
        source, out, lambda i: _scalar(source, op, dtypes, out[1], [a(i) for a in arrays])
    )
