"""The parts of Dynamo and Inductor that the compiled update is built on."""

import pytest
import torch
import torch.nn.functional as F

from ppx_hooks._support.internals import compiler

pytestmark = [pytest.mark.xdist_group("inductor"), pytest.mark.timeout(600)]


def call(module, value):
    if not torch.compiler.is_dynamo_compiling():
        raise compiler.NotCompiledError
    return module(value) + 1


def guarded(graphs):
    return compiler.Guarded(call, lambda graph, _: graphs.append(graph) or graph, whole=True)


def test_a_guarded_function_runs_its_graph_and_notices_a_new_hook():
    graphs, module = [], torch.nn.Identity()
    function = guarded(graphs)
    found = [run(module, torch.ones(())).item() for run in (function.compiling, function)]
    module.register_forward_hook(lambda _, __, value: value * 5)
    with pytest.raises(compiler.NotCompiledError):
        function(module, torch.ones(()))
    found.append(function.compiling(module, torch.ones(())).item())
    assert (found, len(graphs)) == ([2, 2, 6], 2), "Dynamo's run-only mode or its guards changed."


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Sizes that vary run eagerly there.")
def test_a_varying_size_has_the_typical_value_that_it_is_given():
    graphs, value = [], torch.ones(3)
    compiler.mark_varying(value, 0, 40)
    guarded(graphs).compiling(torch.nn.Identity(), value)
    size = compiler.inputs_of(graphs[0])[0]
    assert size.node.hint == 40, "mark_dynamic's hint_override no longer replaces the first size."
    assert not compiler.has_untuned_sizes(graphs[0])


def test_global_hooks_are_listed():
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None) as handle:
        assert compiler.global_hooks() == (handle.id,), "torch keeps global hooks elsewhere."


def test_a_graph_writes_to_its_inputs_and_its_replaced_operations_agree_with_eager():
    rate = 0.5 if torch.__version__ >= "2.7" else 0  # Inductor 2.6 draws other masks than eager.

    def function(given):
        inputs, weight, total = given
        total.add_(compiler.computed_once(total + 1))
        return [F.linear(F.dropout(inputs, rate), weight, weight[0])]

    inputs = [torch.randn(256, 128), torch.randn(128, 128), torch.zeros(())]
    with compiler.faking() as fake:
        fakes = list(map(fake, inputs))
        compiled = compiler.compile_graph(compiler.trace(function, fakes), fakes)
    compiled(*inputs)
    version = inputs[2]._version
    torch.manual_seed(0)
    (found,) = compiled(*inputs)
    assert (inputs[2].item(), inputs[2]._version) == (3, version + 1)
    torch.manual_seed(0)
    expected = F.linear(F.dropout(inputs[0], rate), inputs[1], inputs[1][0])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_inductor_is_told_to_replay_and_which_inputs_are_static(monkeypatch):
    def function(given):
        return [given[2].add_(given[0]) * given[1]]

    def lower(graph, inputs, **settings):
        writes = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        order = graph.graph.find_nodes(op="placeholder")
        written = [order.index(node.args[0]) for node in writes]
        seen.append((bool(settings["cudagraphs"]), settings["static_input_idxs"], written))
        raise LookupError

    monkeypatch.setattr(compiler, "compile_fx_inner", lower)
    seen = []
    with compiler.faking() as fake, pytest.raises(LookupError):
        fakes = [fake(torch.ones(3)) for _ in range(3)]
        graph = compiler.trace(function, fakes)
        assert len(compiler.written_in_place(graph)) == 2
        compiler.compile_graph(graph, fakes, static=[1, 2])
    assert seen == [(True, [1, 2], [2])], "Inductor's settings, or the order of inputs, changed."


@pytest.mark.skipif(torch.__version__ < "2.7", reason="Only Inductor's own cache is on there.")
def test_graphs_that_differ_in_a_constant_do_not_share_a_cache_entry(monkeypatch):
    from torch._functorch._aot_autograd import autograd_cache

    class Found(BaseException):
        pass

    def find(*args, **kwargs):
        raise Found(key_of(*args, **kwargs)[0])

    def key(constant):
        with compiler.faking() as fake, pytest.raises(Found) as found:
            fakes = [fake(torch.ones(2))]
            graph = compiler.trace(lambda given: [given[0] * torch.tensor([1, constant])], fakes)
            compiler.compile_graph(graph, fakes)
        return found.value.args

    key_of = autograd_cache.autograd_cache_key
    monkeypatch.setattr(autograd_cache, "autograd_cache_key", find)
    assert key(2.0) == key(2.0) != key(3.0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def look_up(table, tokens):
    rows = F.embedding(tokens, table, padding_idx=0) + table[tokens - 3]
    return (rows + table.gather(0, tokens[:, None].expand(rows.shape))).sin().sum()


def gradient_of(function, table, tokens):
    table = table.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(function(table, tokens), table)[0]


def as_one_graph(*inputs):
    with compiler.faking() as fake:
        fakes = list(map(fake, inputs))
        graph = compiler.trace(lambda given: [gradient_of(look_up, *given)], fakes)
        compiled = compiler.compile_graph(graph, fakes)
    return compiled(*inputs)[0]


def as_passes(*inputs):
    return gradient_of(torch.compile(look_up, backend=compiler.compile_passes), *inputs)


@pytest.mark.parametrize("form", [as_one_graph, as_passes])
def test_threads_do_not_race_to_add_up_the_gradient_of_a_table(form, two_threads):
    from torch._inductor.utils import run_and_get_code

    assert not compiler.ON_THREADS.keys() & compiler.decompositions, "Inductor now has its own."
    counters = torch._dynamo.utils.counters["inductor"]
    bypasses = counters["fxgraph_cache_bypass"]
    torch.manual_seed(0)
    inputs = torch.randn(7, 64), torch.randint(7, (512,))
    found, sources = run_and_get_code(form, *inputs)
    torch.testing.assert_close(found, gradient_of(look_up, *inputs), rtol=1e-4, atol=1e-3)
    # A race shows in the bits only now and then, so the test reads the code.
    assert any("omp parallel" in source for source in sources)
    assert not any("atomic_add" in source for source in sources)
    assert counters["fxgraph_cache_bypass"] == bypasses, "The code is no longer cached."
