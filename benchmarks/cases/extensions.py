"""Stock extensions, each beside the lines that would do its job by hand."""

import math

import torch

import ppx_hooks as ppx
from cases import beside, case
from ppx_hooks import extensions as ext


@case("recover", "`Recover` and `Watchdog`, over a loop that checks its loss and gradients")
def recover():
    def checks(model):
        parameters = list(model.parameters())

        def check(batch, output):
            norm = torch.nn.utils.get_total_norm([weight.grad for weight in parameters])
            return math.isfinite(output.loss.item()) and math.isfinite(norm.item())

        return check

    # Recover judges updates only once it has seen some.
    return beside(lambda: [(ext.Recover(), None), (ext.Watchdog(), None)], checks, warm_up=24)


@case("monitors", "`NonFiniteGuard`, `Timing`, `Throughput`, `Memory` and a log by tokens")
def monitors():
    def extensions():
        kinds = ext.NonFiniteGuard, ext.Timing, ext.Throughput, ext.Memory
        return [*((kind(), None) for kind in kinds), (ext.LogReport(), (200, "token"))]

    return beside(extensions)


@case("batch-metrics", "`BatchMetrics`, with accuracy in every step")
def batch_metrics():
    def accuracy(batch, output):
        labels = batch["labels"][:, 1:]
        return ((output.logits[:, :-1].argmax(2) == labels).sum() / (labels != -100).sum()).item()

    def extensions():
        return [(ext.BatchMetrics({"accuracy": ppx.metrics.accuracy}), None)]

    return beside(extensions, lambda model: accuracy)


@case("ema", "`EMA`, over one `foreach` call")
def ema():
    def averaging(model):
        weights = [weight.detach() for weight in model.parameters()]
        averages = [weight.clone() for weight in weights]
        return lambda batch, output: torch._foreach_lerp_(averages, weights, 0.001)

    # EMA looks at the model's buffers in its first 12 updates.
    return beside(lambda: [(ext.EMA(), None)], averaging, warm_up=13)


@case("statistics", "`ParameterStatistics` with each gradient's norm in every step, and a log")
def statistics():
    def extensions():
        norms = ext.ParameterStatistics(of="gradients", statistics="norm")
        return [(norms, (1, "iteration")), (ext.LogReport(), None)]

    def summing(model):
        named = dict(model.named_parameters())
        sums = dict.fromkeys(named, 0.0)

        def add(batch, output):
            norms = torch.stack(torch._foreach_norm([weight.grad for weight in named.values()]))
            for name, norm in zip(named, norms.tolist(), strict=True):
                sums[name] += norm

        return add

    return beside(extensions, summing)
