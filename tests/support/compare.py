"""Bit-for-bit comparison of real tensors and of the trees that hold them."""

import torch


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    packed = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain)
    return packed.view(-1).view(torch.uint8).numpy().tobytes() if plain.numel() else b""


def assert_same_tree(actual, expected, path="top"):
    """Equal types, keys, values and bits. The order and kind of dicts do not count."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), f"{path}: {actual!r} is no tensor"
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert bits(actual) == bits(expected), f"{path}: {actual} != {expected}"
    elif isinstance(expected, dict):
        assert isinstance(actual, dict), f"{path}: {actual!r} is no dict"
        assert actual.keys() == expected.keys(), f"{path}: {actual.keys() ^ expected.keys()}"
        for key in expected:
            assert_same_tree(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_tree(*pair, f"{path}/{index}")
    else:
        assert (type(actual), actual) == (type(expected), expected), f"{path}: {actual!r}"


def labelled(checkpoint):
    """A checkpoint's tensors, read, under the corpus's keys: model/<name>, optim/<name>/<slot>."""
    tensors = checkpoint.tensors()
    return {key: tensor.read() for key, tensor in tensors if key.startswith(("model/", "optim/"))}


def arange(*shape, dtype=torch.float32):
    """A tensor in which any misplaced element shows."""
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
