"""An op's family is found without importing the others, which start-up time depends on."""

from ms_dispatch import operators


def test_the_source_of_each_family_names_its_ops():
    keys = {definition.key for definition in operators.load_all()}
    assert keys - operators._homes().keys() == set()
