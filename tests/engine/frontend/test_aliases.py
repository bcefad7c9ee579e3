"""What shares memory with what: each program runs with both libraries, and must agree."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch

import engine
from engine.targets import registry

PROGRAMS = []
LARGE = 4096  # rows of 16 floats, which are read in parts


def program(function):
    PROGRAMS.append(function)
    return function


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


@program
def constructors_share_or_copy(lib):
    array = counting(3)
    made = [
        *(make(array) for make in (lib.from_numpy, lib.as_tensor, lib.asarray, lib.tensor)),
        *(make(array) for make in (lib.Tensor, lib.FloatTensor, lib.DoubleTensor)),
        *(lib.as_tensor(array, dtype=dtype) for dtype in (lib.float32, lib.float64)),
        lib.asarray(array, copy=True),
        *(convert(lib.from_numpy(array)) for convert in (lib.Tensor.float, lib.Tensor.double)),
        *(convert(lib.from_numpy(array)) for convert in (copy.copy, copy.deepcopy, lib.Tensor)),
        lib.from_numpy(array).to("cpu").contiguous().unsqueeze_(0),
    ]
    array += 1
    return made


@program
def refilled_buffer(lib):
    buffer, sums = np.zeros(3, np.float32), []
    batch = lib.from_numpy(buffer)
    for step in range(3):
        buffer[:] = step
        sums += [batch * 2, batch[1:].clone(), lib.from_numpy(buffer) + 1, batch[1:]]
    return sums


@program
def write_before_the_array_is_dropped(lib):
    array, other = counting(3), lib.ones(3)
    tensor, before = lib.from_numpy(array), other * 2
    array[0] = other.numpy()[1] = 7
    del array
    return tensor, other, before


@program
def views_of_arrays(lib):
    results = []
    for rows in (4, LARGE):
        array = counting(rows, 16)
        whole, turned, odd = map(lib.from_numpy, (array, array.T, array[1::2, 3:5]))
        row, flat, copied = whole[1], whole.flatten(), turned[:, :3].reshape(-1)
        early = whole[:2] + 0, whole[[1, -1]], whole.index_select(0, lib.tensor([2, 1]))
        array[1] = -1
        odd[0] += 3
        turned[0, 2] = 9
        whole.diagonal().zero_()
        results += [*early, row, flat[:40], copied, array[:4].copy(), turned.is_contiguous()]
        results += [whole.unfold(0, 2, 1)[1], whole[:, [0]][:3], whole[[0, 1], [3, 4]]]
    return results


@program
def arrays_of_tensors(lib):
    tensor = lib.tensor(counting(2, 3))
    arrays = [tensor.numpy(), tensor.T.numpy(), np.asarray(tensor[1]), tensor[0, 1].numpy()]
    arrays += [tensor.numpy().copy(), tensor.view(lib.int32).numpy(), tensor.T.flatten().numpy()]
    arrays += [tensor.expand(2, 2, 3).numpy(), (tensor.T * 1).T.flatten().numpy()]
    tensor.add_(1)
    arrays[1][0] = 8
    lib.from_numpy(arrays[2]).mul_(2)
    return tensor, arrays, np.shares_memory(arrays[0], tensor.numpy())


@program
def array_follows_an_optimizer(lib):
    weight = lib.nn.Parameter(lib.ones(2))
    optimizer, array, history = lib.optim.SGD([weight], lr=0.25), weight.detach().numpy(), []
    for _ in range(2):
        optimizer.zero_grad()
        (weight * weight).sum().backward()
        optimizer.step()
        history.append(array.copy())
        array[0] = 4
    return history, weight


@program
def parameters_share_values_but_not_gradients(lib):
    array = counting(2)
    source = lib.from_numpy(array)
    first = lib.nn.Parameter(source)
    second = lib.nn.Parameter(first)
    optimizer = lib.optim.SGD([first, second], lr=0.5)
    (first * 2 + second * 4).sum().backward()
    optimizer.step()
    stepped = array.copy()
    source[0] = 5
    return stepped, first, second, first.grad, second.grad, source.requires_grad


@program
def data_is_assigned(lib):
    weight, flat = lib.nn.Parameter(lib.ones(2)), lib.zeros(4)
    backup = weight.data
    weight.data = flat[1:3]
    weight.data.add_(2)
    weight.data -= 1
    flat.mul_(3)
    (weight * weight).sum().backward()
    during = weight.clone()
    weight.data = backup
    backup += 1
    weight.data = weight.data.view(2, 1)
    backup += 1
    return during, flat, weight, weight.grad


@program
def data_leaves_earlier_aliases_together(lib):
    first = lib.nn.Parameter(lib.ones(2))
    second, view, array = lib.nn.Parameter(first), first.detach(), first.detach().numpy()
    first.data = lib.zeros(2)
    view += 1
    return first, second, array


@program
def detached_tensors_get_gradients_of_their_own(lib):
    base, weight = lib.ones(3), lib.ones(3, requires_grad=True)
    leaf = base.detach().requires_grad_()
    with lib.no_grad():
        leaf += 1
    state = base.detach()
    state[1:] += weight[1:] * 2
    state.mul_(3).sum().backward()
    return base, leaf, state, weight.grad, base.requires_grad


@program
def views_by_tensor_indices_and_einsum(lib):
    counts, array = lib.zeros(2, 2), counting(LARGE, 16)
    for label, guess in lib.tensor([[0, 1], [1, 1], [0, -1]]):
        counts[label][guess] += 1
    corner = counts[lib.tensor(1), lib.tensor(0)]
    lib.einsum("ii->i", counts).add_(5)
    lib.einsum("ij->ji", counts)[0].mul_(2).add_(1)
    counts[:, 0].ravel().zero_()
    lib.from_numpy(array)[:, lib.tensor(2)][:2].neg_()
    return counts, corner, array[:3]


@program
def deep_copies_keep_their_aliases(lib):
    whole = lib.ones(2)
    twin, part, parameter = copy.deepcopy([whole, whole[1:], lib.nn.Parameter(whole)])
    twin += 1
    return whole, twin, part, parameter, parameter.requires_grad


@program
def state_is_assigned(lib):
    layer, weight = lib.nn.Linear(1, 1, bias=False), lib.ones(1, 1)
    layer.load_state_dict({"weight": weight}, assign=True)
    weight += 1
    return layer.weight


@program
def contiguous_copies_permuted_results(lib):
    image = lib.ones(2, 2, 3).permute(2, 0, 1) / 2
    image.contiguous().sub_(0.5)
    image.flatten().add_(1)
    image.permute(1, 2, 0).reshape(-1).mul_(4)
    return image


@program
def strides_of_results(lib):
    functional, last = lib.nn.functional, lib.channels_last
    row_major = lib.ones(2, 3, 4, 5)
    x = lib.ones(2, 4, 5, 3).permute(0, 3, 1, 2)
    y = lib.ones(5, 4, 3, 2).permute(3, 2, 1, 0)
    results = [x + y, y + x, row_major * x, x * row_major, row_major[0, 0] - y, 2 / y, y[:, 1:] + 1]
    results += [-y, y.exp(), y.abs(), y.relu(), y**2, y > 0, y.clamp(0, 1), y.sigmoid(), ~(y > 0)]
    results += [y.clone(), y.double(), y.to(lib.int32), lib.zeros_like(y), lib.where(y > 0, y, x)]
    results += [functional.gelu(y), functional.leaky_relu(y), y.softmax(1), y.cumsum(0)]
    results += [y.contiguous(), y.contiguous(memory_format=last), y.to(memory_format=last)]
    results += [y.masked_fill(y > 0, 1), lib.tensor(counting(2, 3).T), y[0, 0].expand(2, 4, 5) * 2]
    results += [functional.conv2d(x, lib.ones(3, 3, 2, 2)), functional.max_pool2d(x, 2), y.flip(0)]
    results += [functional.batch_norm(z, lib.zeros(3), lib.ones(3)) for z in (x, y)]
    results += [functional.adaptive_avg_pool2d(lib.ones(1, 2, 2, 1).permute(3, 2, 0, 1), [2, 5])]
    results += [lib.cat([x, x]), x[[0, 1]], y[:, [0, 1]], y.sort(0)[0], lib.rand_like(y)]
    return [result.stride() for result in results], x.is_contiguous(memory_format=last)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_program_agrees_with_pytorch(function):
    assert plain(function(engine)) == plain(function(torch))


def test_a_batch_of_a_large_array_copies_only_itself():
    array = counting(1 << 18, 16)
    before = registry.get("cpu").tensor_bytes
    tracemalloc.start()
    data = engine.from_numpy(array)
    loader = engine.utils.data.DataLoader(engine.utils.data.TensorDataset(data), batch_size=32)
    batches = [data[5:37], data[engine.arange(32) * 3], next(iter(loader))[0]]
    batches.append(engine.stack([data[row] for row in range(32)]))
    data[7] = 0
    sums = [batch.sum().item() for batch in batches]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    original = counting(96, 16)
    assert sums == [array[5:37].sum(), original[::3].sum(), *[original[:32].sum()] * 2]
    assert registry.get("cpu").tensor_bytes - before < array.nbytes / 8
    assert peak < array.nbytes


def test_a_link_ends_with_the_last_alias():
    tensors = [engine.from_numpy(counting(4)[1:]), engine.nn.Parameter(engine.ones(2))]
    tensors.append(engine.ones(2))
    tensors[-1].numpy()
    assert plain(tensors) == [[1, 2, 3], [1, 1], [1, 1]]
    assert not any(tensor._link for tensor in tensors)


def test_a_read_only_array_refuses_writes():
    array = counting(2)
    array.flags.writeable = False
    tensor = engine.from_numpy(array)
    with pytest.raises(RuntimeError, match="read-only"):
        tensor.add_(1)
    assert tensor.tolist() == [0, 1]


def test_a_bad_row_of_a_large_array_is_an_error():
    array = counting(LARGE, 16)
    with pytest.raises(IndexError, match=str(LARGE)):
        engine.from_numpy(array)[[0, LARGE]].tolist()


def test_jit_reads_and_writes_shared_tensors():
    def run(wrapper):
        array, buffer, source = counting(2), counting(LARGE, 16), engine.ones(2)
        total, weight = engine.from_numpy(array), engine.nn.Parameter(source, requires_grad=False)

        @wrapper
        def step(batch):
            total.add_(batch * weight)
            weight.mul_(2)
            batch.neg_()
            return total * 2

        results = []
        for number in range(3):
            buffer[0] = number
            array[0] += 1
            source += 1
            results += [step(engine.from_numpy(buffer)[0, :2]), array.copy(), buffer[0].copy()]
        return plain([results, source])

    assert run(engine.jit) == run(lambda function: function)


def test_jit_refuses_to_part_a_tensor_from_its_aliases():
    weight = engine.nn.Parameter(engine.from_numpy(np.ones(2, np.float32)))

    @engine.jit
    def double():
        weight.data = weight.data * 2

    for _ in range(3):
        double()
    array = weight.detach().numpy()
    with pytest.raises(RuntimeError, match="copy_"):
        double()
    assert weight.tolist() == array.tolist() == [8, 8]


def test_the_results_of_a_jitted_function_alias_what_the_plain_ones_do(device):
    def run(wrap):
        kept = engine.zeros(3, device=device)
        w = engine.ones(3, device=device, requires_grad=True)

        def function(x):
            w.grad = None
            (w * x[0]).sum().backward()
            y = x * 2
            return x, x[1], kept[1:], y, y.t(), w.grad, (x + 1)[0]

        function, seen = wrap(function), []
        for _ in range(3):
            results = function(x := engine.ones(2, 3, device=device))
            for step, result in enumerate(results, 1):
                result.add_(step)
            seen += [results[0] is x, *(each.tolist() for each in (*results, kept, w.grad))]
        return seen

    assert run(engine.jit) == run(lambda function: function)


@pytest.mark.parametrize("wrap", [lambda function: function, engine.jit], ids=["plain", "jit"])
def test_links_that_a_function_makes_hold_after_it(wrap):
    weight = engine.nn.Parameter(engine.zeros(2))

    @wrap
    def step(x):
        weight.data = doubled = x * 2
        weight.data.add_(1)
        return doubled, engine.nn.Parameter(x[1:])

    for start in (1.0, 2.0, 3.0):
        x = engine.full((2,), start)
        doubled, shared = step(x)
        x.zero_()
        doubled.mul_(10)
        assert (weight.tolist(), shared.tolist()) == ([20 * start + 10] * 2, [0])
        del doubled


def test_jit_refuses_to_tie_two_tensors_from_outside():
    weight = engine.zeros(2)
    with pytest.raises(engine.JitError, match="copy_"):
        engine.jit(lambda x: setattr(weight, "data", x))(engine.ones(2))
