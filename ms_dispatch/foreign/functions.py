"""Finds the address of a C function, and the types that it declares, whoever made it."""

from __future__ import annotations

import ctypes
import numbers
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.errors import RegistrationError

#: NumPy's character for each of C's types, once "unsigned" and a redundant "int" are left out.
_C_TYPES = {
    "char": "b",
    "short": "h",
    "int": "i",
    "long": "l",
    "long long": "q",
    "longlong": "q",
    "float": "f",
    "double": "d",
    "long double": "g",
    "_Bool": "?",
    "bool": "?",
    **dict.fromkeys(("ssize_t", "Py_ssize_t", "ptrdiff_t", "intptr_t", "npy_intp"), "p"),
    **dict.fromkeys(("size_t", "uintptr_t"), "P"),
}


class CType(NamedTuple):
    """A number, or a pointer to numbers. The dtype is None for any other type, and for void."""

    is_pointer: bool
    dtype: np.dtype[np.generic] | None

    def __str__(self) -> str:
        if self.is_pointer:
            return "a pointer" if self.dtype is None else f"a pointer to {self.dtype}"
        return "a type that cannot be passed" if self.dtype is None else str(self.dtype)


class CFunction(NamedTuple):
    name: str
    address: int
    #: None where the function does not say.
    parameters: tuple[CType, ...] | None = None
    #: The address that a LowLevelCallable carries along.
    user_data: int | None = None


def inspect_function(function: Any) -> CFunction:
    """Imports neither numba, cffi nor SciPy: whoever has their objects has done so."""
    if isinstance(function, ctypes.c_void_p):
        function = function.value or 0
    if isinstance(function, numbers.Integral) and not isinstance(function, bool):
        found = CFunction("c_function", int(function))
    elif isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        found = _of_ctypes(function)
    elif _is_instance(function, "numba.core.ccallback", "CFunc"):
        found = _of_numba(function)
    elif _is_instance(function, "scipy._lib._ccallback", "LowLevelCallable"):
        found = _of_low_level_callable(function)
    elif _is_instance(getattr(function, "__self__", None), "_cffi_backend", "Lib"):
        pointer = sys.modules["_cffi_backend"].FFI().addressof(function.__self__, function.__name__)
        found = _of_cffi(pointer)._replace(name=function.__name__)
    elif _is_instance(function, "_cffi_backend", "_CDataBase"):
        found = _of_cffi(function)
    else:
        raise RegistrationError(
            "from_pointer takes a ctypes or cffi function, a numba cfunc, a LowLevelCallable or "
            f"an address, not {function!r}"
        )
    if not 0 < found.address < 2**64:
        raise RegistrationError(f"{found.address} is not the address of a function")
    return found


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _check_result(name: str, result: CType | None) -> None:
    """ctypes says int of a function that was not declared, so an integer must pass."""
    if result and (result.is_pointer or result.dtype is None or result.dtype.kind not in "biu"):
        raise RegistrationError(f"{name} returns {result}; a kernel writes its results to `out`")


def _of_ctypes(function: Any) -> CFunction:
    name = getattr(function, "__name__", "c_function")
    if function._flags_ & ctypes._FUNCFLAG_PYTHONAPI:  # type: ignore[attr-defined]
        raise RegistrationError(f"{name} is declared to need the GIL, which kernels run without")
    _check_result(name, function.restype and _from_ctypes(function.restype))
    declared = function.argtypes
    parameters = None if declared is None else tuple(map(_from_ctypes, declared))
    return CFunction(name, ctypes.cast(function, ctypes.c_void_p).value or 0, parameters)


def _from_ctypes(declared: Any) -> CType:
    if not isinstance(declared, type):
        return CType(False, None)
    if issubclass(declared, ctypes._Pointer | ctypes.Array):
        return CType(True, _from_ctypes(declared._type_).dtype)
    if issubclass(declared, ctypes.c_void_p | ctypes.c_char_p):
        # That of `numpy.ctypeslib.ndpointer` has a dtype.
        return CType(True, getattr(declared, "_dtype_", None))
    code = getattr(declared, "_type_", None)
    return CType(False, np.dtype(code) if code in tuple("?bBhHiIlLqQfdg") else None)


def _of_numba(function: Any) -> CFunction:
    def translated(declared: Any) -> CType:
        element = getattr(declared, "dtype", declared)
        is_number = re.fullmatch(r"bool|(u?int|float|complex)\d+", element.name)
        is_pointer = element is not declared or declared.name == "void*"
        return CType(is_pointer, np.dtype(element.name) if is_number else None)

    name, signature = getattr(function, "__name__", "cfunc"), function._sig
    if signature.return_type.name != "none":
        _check_result(name, translated(signature.return_type))
    return CFunction(name, function.address, tuple(map(translated, signature.args)))


def _of_cffi(function: Any) -> CFunction:
    ffi = sys.modules["_cffi_backend"].FFI()
    declared = ffi.typeof(function)
    if declared.kind != "function" or declared.ellipsis:
        raise RegistrationError(f"a kernel is a function of fixed arguments, not {declared.cname}")
    address = int(ffi.cast("uintptr_t", function))
    return _spelt(address, declared.result.cname, [each.cname for each in declared.args])


def _of_low_level_callable(function: Any) -> CFunction:
    capsule = ctypes.py_object(tuple.__getitem__(function, 0))

    def ask(question: str, *arguments: bytes) -> int:
        prototype = ctypes.PYFUNCTYPE(
            ctypes.c_void_p, ctypes.py_object, *[ctypes.c_char_p] * len(arguments)
        )
        return prototype((question, ctypes.pythonapi))(capsule, *arguments) or 0

    result, _, listed = function.signature.removesuffix(")").partition("(")
    address = ask("PyCapsule_GetPointer", function.signature.encode())
    found = _spelt(address, result, listed.split(","))
    if function.user_data is not None:
        found = found._replace(user_data=ask("PyCapsule_GetContext"))
    return found._replace(name=getattr(function.function, "__name__", found.name))


def _spelt(address: int, result: str, parameters: list[str]) -> CFunction:
    if result.strip() != "void":
        _check_result("the function", _from_spelling(result))
    return CFunction("c_function", address, tuple(map(_from_spelling, parameters)))


def _from_spelling(spelling: str) -> CType:
    stars = spelling.count("*")
    words = [w for w in re.findall(r"\w+", spelling) if w not in ("const", "restrict", "signed")]
    is_unsigned = "unsigned" in words
    words = [w for w in words if w != "unsigned" and (w != "int" or len(words) == 1)]
    name = " ".join(words) or "int"
    code = _C_TYPES.get(name)
    if sized := re.fullmatch(r"(?:npy_)?(u?int(?:8|16|32|64)|float(?:32|64))(?:_t)?", name):
        code = np.dtype(sized[1]).char
    if code is None or stars > 1 or (stars and spelling.split() == ["char", "*"]):
        return CType(stars > 0, None)
    return CType(stars > 0, np.dtype(code.upper() if is_unsigned else code))
