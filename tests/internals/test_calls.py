"""The attribute through which a module's calls are redirected."""

import copy

from torch import nn

from ppx_hooks._support.internals import calls


def test_a_redirection_takes_the_modules_calls_and_not_those_of_its_copies():
    module = nn.Identity()
    direct = calls.current_call(module)
    calls.redirect(module, lambda value: direct(value) + 1)
    found = module(1), copy.deepcopy(module)(1), calls.redirection(nn.Identity())
    assert found == (2, 1, None), "Module.__call__ no longer goes through _compiled_call_impl."
