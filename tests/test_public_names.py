"""Each public name is documented, its example runs, and a class's name has one meaning in its package."""

import ast
import collections
import doctest
from pathlib import Path

import jax
import pytest

import jaxattack
import jaxopt_ima
import jaxsweep

PACKAGES = [jaxopt_ima, jaxattack, jaxsweep]
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name) for package in PACKAGES for name in package.__all__
}


def test_every_public_name_has_a_docstring():
    # A dataclass without one gets its signature as a docstring.
    bare = [name for name, thing in PUBLIC.items() if (thing.__doc__ or "").partition("(")[0] in name]
    assert bare == []


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if ">>>" in (thing.__doc__ or "")])
@pytest.mark.slow
def test_the_docstrings_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"__name__": name}, name, None, 0)
    with jax.numpy_rank_promotion("allow"):  # as in a user's script
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_no_two_classes_share_a_name(package):
    files = collections.defaultdict(list)
    for path in Path(package.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(path.name)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
