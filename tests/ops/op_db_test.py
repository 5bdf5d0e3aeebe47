"""Compares operations with PyTorch, in value and gradient, on PyTorch's own sample inputs.

usage: op_db_test.py PROGRAM, which is op_db.cpp, built.

Each adapter turns a sample into cases of one dimension: reduced dimensions are merged, and `keepdim` is dropped.
A sample that needs an option which the library lacks gives no case, and is counted as left out.
"""

import math
import subprocess
import sys
import warnings
from collections import Counter

import torch
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import op_db

ALL_DIMS = 99
MOST_DIMS = 6
ADAPTERS = {}


def adapts(*names):
    return lambda adapter: ADAPTERS.update(dict.fromkeys(names, adapter))


def case(name, function, inputs, *arguments, text="-"):
    return name, text, arguments, inputs, function


def at_least_1d(x):
    return x.reshape(1) if x.dim() == 0 else x


@adapts("rsqrt", "sin", "cos", "erf", "log1p", "floor", "round")
def elementary(name, x, **options):
    if not options:
        yield from (case(name, getattr(torch, name), [x], text=kind) for kind in ("double", "float"))


@adapts("pow", "maximum", "minimum", "logical_and", "logical_or", "logical_xor", "logical_not", "isfinite")
def elementwise(name, *inputs):
    yield case(name, getattr(torch, name), list(inputs))
    if name == "pow":
        yield from (
            case(name, torch.pow, pair)
            for pair in ([inputs[0], 2.0], [inputs[0], 3.0], [inputs[0], 0.5], [1.5, inputs[0]])
        )


@adapts("nn.functional.softplus")
def softplus(_, x, beta=1, threshold=20):
    yield case("softplus", lambda x: functional.softplus(x, beta, threshold), [x], beta, threshold)


@adapts("clamp")
def clamp(name, x, low=None, high=None):
    def function(x, *bounds):
        return x.clamp(*(torch.as_tensor(bound, dtype=x.dtype) for bound in bounds))

    yield case(
        name, function, [x, -math.inf if low is None else low.double(), math.inf if high is None else high.double()]
    )
    yield case(name, function, [x, -1.0, 2.5])


@adapts("where")
def where(name, a, condition, b):
    def function(condition, *choices):
        return torch.where(condition != 0, *(torch.as_tensor(choice, dtype=torch.float64) for choice in choices))

    yield from (case(name, function, [condition.long(), *pair]) for pair in ((a, b), (9.0, b), (a, 9.0), (1.5, -2.0)))


@adapts("nn.functional.one_hot")
def one_hot(_, ids, num_classes):
    classes = num_classes if num_classes >= 0 else int(ids.max()) + 1
    yield case("one_hot", lambda ids: functional.one_hot(ids, classes), [ids], classes)


@adapts("tril", "triu")
def triangle(name, x, diagonal=0):
    yield case(name, lambda x: getattr(torch, name)(x, diagonal), [x], diagonal)


def merged(x, dim):
    """x, and the one dimension of it that stands for `dim`."""
    if dim is None or dim == () or dim == [] or x.dim() == 0:
        return x, ALL_DIMS
    dims = [d % x.dim() for d in ([dim] if isinstance(dim, int) else dim)]
    if len(dims) == 1:
        return x, dims[0]
    return x.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1), 0


def reduction(name, function, x, dim, *arguments):
    x, dim = merged(x, dim)
    return case(name, lambda x: function(x.flatten(), 0) if dim == ALL_DIMS else function(x, dim), [x], dim, *arguments)


@adapts("logsumexp", "any", "all")
def plain_reduction(name, x, dim=None, keepdim=False):
    yield reduction(name, getattr(torch, name), x, dim)


@adapts("var")
def var(name, x, dim=None, keepdim=False, correction=None, unbiased=True):
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased) if correction is None else correction
    yield reduction(name, lambda x, d: x.var(d, correction=correction), x, dim, correction)


@adapts("linalg.vector_norm")
def norm(_, x, ord=2, dim=None, keepdim=False):
    if ord > 0:
        yield reduction("norm", lambda x, d: torch.linalg.vector_norm(x, ord, d), x, dim, ord)


@adapts("argmin")
def argmin(name, x, dim=None, keepdim=False):
    yield reduction(name, torch.argmin, *((x.flatten(), 0) if dim is None or x.dim() == 0 else (x, dim)))


@adapts("log_softmax", "cumsum")
def along(name, x, dim, dtype=None):
    yield reduction(name, getattr(torch, name), at_least_1d(x), dim)


@adapts("sort")
def sort(name, x, dim=-1, descending=False, stable=True):
    x = at_least_1d(x)
    yield case(name, lambda x: x.sort(dim=dim, descending=descending, stable=True), [x], dim, int(descending))


@adapts("nn.functional.cross_entropy")
def cross_entropy(_, logits, targets, weight=None, ignore_index=-100, reduction=None):
    if weight is not None or targets.is_floating_point():
        return
    for smoothing in (0, 0.25):

        def function(logits, targets, smoothing=smoothing):
            options = {"ignore_index": ignore_index, "label_smoothing": smoothing, "reduction": "none"}
            return functional.cross_entropy(logits.movedim(-1, 1), targets, **options)

        yield case("cross_entropy", function, [logits.movedim(1, -1), targets], smoothing, ignore_index)


@adapts("index_select", "gather", "index_add", "scatter_add")
def indexed(name, x, dim, index, *source, alpha=1):
    inputs = [at_least_1d(each) for each in (x, index.long(), *(alpha * each for each in source))]
    if name.startswith("index") or inputs[0].dim() == inputs[1].dim():
        yield case(name, lambda x, *rest: getattr(torch, name)(x, dim, *rest), inputs, dim)


@adapts("slice_scatter")
def slice_scatter(name, x, source, dim, start, end, step):
    if step == 1:
        yield case(name, lambda x, source: x.slice_scatter(source, dim, start, end), [x, source], dim, start)


@adapts("permute")
def permute(name, x, dims):
    yield case(name, lambda x: x.permute(dims), [x], *dims)


@adapts("expand")
def expand(name, x, shape):
    yield case(name, lambda x: x.expand(shape), [x])


@adapts("stack")
def stack(name, parts, dim):
    if (dim := dim % (parts[0].dim() + 1)) in (0, 1, parts[0].dim()):
        yield case(name, lambda *parts: torch.stack(parts, dim), parts, dim)


@adapts("nn.functional.pad")
def pad(_, x, widths, mode="constant", value=0):
    for i in range(0, len(widths) if mode != "circular" else 0, 2):
        only = [width if i <= j < i + 2 else 0 for j, width in enumerate(widths)]
        yield case(
            "pad",
            lambda x, only=only: functional.pad(x, only, mode, *([value] if mode == "constant" else [])),
            [x],
            *(-1 - i // 2, *widths[i : i + 2], value, ("constant", "reflect", "replicate").index(mode)),
        )


@adapts("flip")
def flip(name, x, dims):
    yield from (case(name, lambda x, dim=dim: x.flip(dim), [at_least_1d(x)], dim) for dim in dims)


@adapts("repeat_interleave")
def repeat_interleave(name, x, repeats, dim=None, output_size=None):
    if isinstance(repeats, int):
        x, dim = (x.flatten(), 0) if dim is None else (x, dim)
        yield case(name, lambda x: x.repeat_interleave(repeats, dim), [x], dim, repeats)


@adapts("einsum")
def einsum(name, operands, equation):
    yield case(name, lambda *operands: torch.einsum(equation, *operands), operands, text=equation.replace(" ", ""))


def each_dimension(size, dims):
    return list(size) * (dims // len(size)) if isinstance(size, (tuple, list)) else [size] * dims


@adapts("nn.functional.conv1d", "nn.functional.conv2d")
def conv(name, x, w, bias=None, stride=1, padding=0, dilation=1, groups=1):
    name, dims = name.split(".")[-1], w.dim() - 2
    x, dilation = x if x.dim() == w.dim() else x[None], each_dimension(dilation, dims)
    if padding == "same":
        spans = [(size - 1) * step for size, step in zip(w.shape[2:], dilation)]
        if any(span % 2 for span in spans):
            return
        padding = [span // 2 for span in spans]
    stride, padding = each_dimension(stride, dims), each_dimension(0 if padding == "valid" else padding, dims)
    yield case(
        name,
        lambda x, w, bias=None: getattr(functional, name)(x, w, bias, stride, padding, dilation, groups),
        [x, w] if bias is None else [x, w, bias],
        *(*w.shape[2:], *stride, *padding, *dilation, 0, groups),
    )


def pooling(name, function, x, kernel, stride, padding, dilation, *flags):
    name = name.split(".")[-1]
    sizes = [
        size for sizes in (kernel, stride or kernel, padding, dilation) for size in each_dimension(sizes, int(name[-2]))
    ]
    return case(name, lambda x: function(getattr(functional, name), x), [x], *sizes, *map(int, flags))


@adapts("nn.functional.max_pool1d", "nn.functional.max_pool2d")
def max_pool(name, x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    # The samples that ask for indices repeat the others.
    if not return_indices:
        options = (kernel_size, stride, padding, dilation, ceil_mode)
        yield pooling(name, lambda pool, x: pool(x, *options), x, *options)


@adapts("nn.functional.avg_pool1d", "nn.functional.avg_pool2d")
def avg_pool(name, x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor=None):
    options = (kernel_size, stride or kernel_size, padding, ceil_mode, count_include_pad)
    yield pooling(name, lambda pool, x: pool(x, *options), x, *options[:3], 1, *options[3:])


def words(x):
    x = torch.as_tensor(x, dtype=torch.float64).detach()
    return " ".join(map(repr, (x.dim(), *x.shape, *x.flatten().tolist())))


def line_of(name, text, arguments, given, function):
    kinds = ["scalar" if not torch.is_tensor(x) else "real" if x.is_floating_point() else "index" for x in given]
    inputs = [x.detach().double().clone().requires_grad_() if kind == "real" else x for x, kind in zip(given, kinds)]
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    dy = torch.randn(results[0].shape).double()
    reals = [x for x, kind in zip(inputs, kinds) if kind == "real"]
    gradients = torch.autograd.grad(results[0], reals, dy, materialize_grads=True) if results[0].requires_grad else []
    lists = (
        [f"{kind} {words(x)}" for x, kind in zip(inputs, kinds)],
        list(map(words, results)),
        list(map(words, gradients)),
    )
    return " ".join([name, text, words(arguments), *(f"{len(items)} {' '.join(items)}" for items in lists), words(dy)])


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    names, lines, samples, left_out = [], [], 0, Counter()
    for info in op_db:
        if info.name not in ADAPTERS or info.variant_test_name.startswith("decimals"):
            continue
        for sample in info.sample_inputs(
            "cpu", torch.float32 if info.supports_dtype(torch.float32, "cpu") else torch.int64
        ):
            cases = list(ADAPTERS[info.name](info.name, sample.input, *sample.args, **sample.kwargs))
            cases = [each for each in cases if all(torch.as_tensor(x).dim() <= MOST_DIMS for x in each[3])]
            samples += 1
            left_out[info.name] += not cases
            names += [each[0] for each in cases]
            lines += [line_of(*each) for each in cases]
    run = subprocess.run([sys.argv[1]], input="\n".join(lines), capture_output=True, text=True, check=False)
    answers = [line.split(" ", 1) for line in run.stdout.splitlines()]
    if run.returncode != 0 or len(answers) != len(lines):
        sys.exit(f"{run.stderr}op_db ended with status {run.returncode}")
    splits, failed = Counter(), set()
    for name, line, (count, problem) in zip(names, lines, answers):
        # Four are all-Replicate.
        splits[name] += max(int(count) - 4, 0)
        if problem and name not in failed:
            failed.add(name)
            print(f"FAILED {name}: {problem}\n  {line[:200]}")
    for name in (name for name in splits if splits[name] == 0):
        failed.add(name)
        print(f"FAILED {name}: no split was accepted")
    print(f"op_db: {len(splits)} operations, {samples} samples, {len(lines)} cases, {splits.total()} split runs")
    print(f"op_db: samples left out: {dict(+left_out)}")
    print(f"{len(splits) - len(failed)} passed, {len(failed)} failed, 0 skipped")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
