"""Whose code a module is."""

from flatgrad.ad.core.libraries import Author, author, is_library, trace_as_users_code
from flatgrad.sampling import chain, metric, nuts


def test_a_declaration_replaces_an_earlier_answer():
    name = "flatgrad.half_imported"
    assert author(name) is Author.FLATGRAD
    assert is_library(name)
    trace_as_users_code(name)
    assert author(name) is Author.USER
    assert not is_library(name)


def test_only_the_modules_that_declare_it_are_traced_as_users_code():
    assert {author(module.__name__) for module in (chain, metric, nuts)} == {Author.USER}
    assert author("flatgrad.sampling") is Author.FLATGRAD
