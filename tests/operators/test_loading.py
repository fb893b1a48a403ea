"""Each family lists its ops, so that one is found without importing the others."""

from tests.support.processes import run_script


def test_the_lists_name_every_op_and_the_module_that_defines_it():
    printed = run_script("""
        import importlib, pkgutil, sys
        from ms_dispatch import operators
        from ms_dispatch.opdef.definition import Operator

        found, construct = {}, Operator.__init__

        def noting_the_module(self, key, *arguments):
            frame = sys._getframe()
            while frame.f_code.co_name != "<module>":
                frame = frame.f_back
            found[key] = frame.f_globals["__name__"]
            construct(self, key, *arguments)

        Operator.__init__ = noting_the_module
        for module in pkgutil.walk_packages(operators.__path__, f"{operators.__name__}."):
            importlib.import_module(module.name)
        print(sorted(found.items() ^ operators.MODULES.items()))
    """)
    assert printed.strip() == "[]"


def test_an_unknown_name_loads_no_op():
    printed = run_script("""
        from ms_dispatch import operators
        from ms_dispatch.opdef.definition import DEFINED

        print(operators.load("Imaginary"), len(DEFINED))
    """)
    assert printed.strip() == "None 0"
