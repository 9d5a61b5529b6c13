"""`nn.Linear` and `nn.convert`."""

import copy
import io

import pytest
import torch
from operands import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    assert_exact,
    exact,
    integers,
    scales,
    whole_numbers,
)
from torch import nn
from torch.nn.utils import parametrize, prune

import streamk
from streamk.nn import Linear, convert

BLOCKS = [None, (1, -1), (1, 128), (128, 128)]


class Tiny(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.body = nn.Sequential(nn.Linear(width, 24), nn.ReLU(), nn.Linear(24, width))
        self.unembed = nn.Linear(width, 10, bias=False)
        self.unembed.weight = self.embed.weight

    def forward(self, tokens):
        return self.unembed(self.body(self.embed(tokens)))


TOKENS = torch.arange(6).view(2, 3)


def in_fp8(model):
    return [name for name, each in model.named_parameters() if each.dtype.itemsize == 1]


def assert_near(got, wanted, tolerance):
    assert got.dtype == wanted.dtype
    assert (got.float() - wanted.float()).norm() < tolerance * wanted.float().norm()


def test_a_converted_model_keeps_its_parameters_hooks_and_keys():
    model = Tiny()
    original, parameters, seen = copy.deepcopy(model), list(model.parameters()), []
    model.body[0].register_forward_hook(lambda module, *_: seen.append(type(module)))
    assert convert(model) is model
    assert all(ours is its for ours, its in zip(model.parameters(), parameters, strict=True))
    assert model.unembed.weight is model.embed.weight
    assert list(model.state_dict()) == list(original.state_dict())
    for each in model, original:
        each(TOKENS).square().sum().backward()
    assert seen == [Linear]
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, original)))


@pytest.mark.parametrize("granularity", ["tensor", "line", "1x128", "128x128"])
def test_a_checkpoint_is_taken_as_stored(executor, granularity):
    weight = integers((130, 144), E4M3, device=executor.device)
    scale, each = scales(granularity, 130, 144, executor.device)
    x, bias = (whole_numbers(shape, FP32, executor.device) for shape in [(2, 3, 144), (130,)])
    layer = Linear.from_quantized(weight, scale, bias, executor=executor.name)
    assert layer.weight.data_ptr() == weight.data_ptr()
    assert torch.equal(layer(x), exact(x, (weight.double() * each).T) + bias)


@pytest.mark.parametrize("scale", [2, torch.full((8,), 2, dtype=BF16)])
def test_a_weight_is_laid_out_once(scale):
    weight, x = integers((8, 40), E4M3, "C"), whole_numbers((3, 40))
    layer = Linear.from_quantized(weight, scale)
    reloaded = Linear(40, 8, False, "meta", E4M3, block=layer.block)
    reloaded.load_state_dict(layer.state_dict(), assign=True)
    for each in layer, reloaded, copy.deepcopy(layer), copy.deepcopy(layer).to("meta"):
        _, b, options = each.matmul_arguments(x)
        a = torch.empty(1, 40, dtype=BF16, device=b.device)
        assert streamk.plan(a, b, "h100", **options).repacks == (None, None)
    assert_exact(reloaded(x), x, 2 * weight.float().T)


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_quantised_layer_is_near_the_original(block, activations):
    original = nn.Linear(200, 136, dtype=BF16)
    layer = convert(copy.deepcopy(original), E4M3, block=block, activations=activations)
    for shape in (200,), (2, 5, 200):
        x = torch.randn(shape, dtype=BF16)
        assert layer.matmul_arguments(x)[0].dtype == (E4M3 if activations else BF16)
        assert_near(layer(x), original(x), 0.06)
    with torch.autocast("cpu", FP16):
        assert_near(layer(x.float()), original(x), 0.06)


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


# At K = 200 the weight's rows are padded, which safetensors does not take.
@pytest.mark.parametrize(
    ("store", "k"),
    [(through_torch_save, 200), (through_torch_save, 208), (through_safetensors, 208)],
)
@pytest.mark.parametrize(
    ("block", "shape"), [*zip(BLOCKS, [(), (136, 1), (136, 2), (2, 2)], strict=True)]
)
def test_a_state_dict_is_plain_and_loads(store, k, block, shape):
    layer = Linear(k, 136, dtype=E4M3, block=block)
    state = store(layer.state_dict())
    assert {key: (each.dtype, each.shape) for key, each in state.items()} == {
        "weight": (E4M3, (136, k)),
        "weight_scale": (FP32, shape),
        "bias": (FP32, (136,)),
    }
    blank = convert(nn.Linear(k, 136, device="meta"), E4M3, block=block).to_empty(device="cpu")
    blank.load_state_dict(state)
    x = torch.randn(3, k)
    assert torch.equal(blank(x), layer(x))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_checkpoint_loads_in_place(block):
    source, layer = (Linear(200, 136, dtype=E4M3, block=block) for _ in range(2))
    for key, own in layer.state_dict().items():
        own.copy_(source.state_dict()[key])
    x = torch.randn(3, 200)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("lacking", ["weight", "weight_scale"])
def test_a_weight_and_its_scales_load_together(lacking):
    state = Linear(16, 8, dtype=E4M3).state_dict()
    del state[lacking]
    with pytest.raises(RuntimeError, match="only one of weight and weight_scale"):
        Linear(16, 8, dtype=E4M3).load_state_dict(state, strict=False)


def test_a_numbers_scale_is_not_rounded_to_the_default_dtype():
    torch.set_default_dtype(FP16)
    try:
        layer = Linear.from_quantized(torch.ones(8, 16).to(E4M3), 2.0**-30)
    finally:
        torch.set_default_dtype(FP32)
    assert layer.weight_scale == 2.0**-30


@pytest.mark.parametrize(("stored", "own"), [(None, E4M3), (E4M3, None), (E5M2, E4M3)])
def test_loading_never_casts_fp8(stored, own):
    layer = Linear(16, 8, dtype=own)
    before = layer.weight.float().clone()
    with pytest.raises(RuntimeError, match="in the checkpoint and"):
        layer.load_state_dict(Linear(16, 8, dtype=stored).state_dict(), strict=False)
    assert torch.equal(layer.weight.float(), before)


def test_casting_a_model_leaves_fp8_alone():
    model = convert(Tiny(), E4M3)
    layer, wanted = model.body[0], model(TOKENS)
    scale = layer.weight_scale.clone()
    for cast in model.half, model.bfloat16, lambda: model.to("cpu", FP32), lambda: model.type(FP16):
        cast()
        assert (layer.weight.dtype, layer.bias.dtype) == (E4M3, model.embed.weight.dtype)
        assert torch.equal(layer.weight_scale, scale)
        assert_near(model(TOKENS).float(), wanted, 0.02)
    model.to("meta", BF16)
    assert (layer.weight.dtype, layer.weight_scale.device.type) == (E4M3, "meta")
    assert model(TOKENS.to("meta")).shape == wanted.shape


def test_a_quantised_layer_can_be_initialised_late():
    layer = Linear(64, 8, device="meta", dtype=E4M3).to_empty(device="cpu")
    layer.reset_parameters()
    peaks = (layer.weight.float() * layer.weight_scale).abs().amax(1)
    assert ((peaks > 0.1) & (peaks < 0.126)).all()


@pytest.mark.parametrize(
    ("skip", "quantized"),
    [
        (None, ["body.0", "body.2"]),
        ((), ["body.0", "body.2", "unembed"]),
        ("body", ["unembed"]),
        (["2", "un*"], ["body.0"]),
        (lambda name, module: name != "body.2" and isinstance(module, nn.Linear), ["body.2"]),
    ],
)
def test_skip(skip, quantized):
    model = convert(Tiny(), E4M3, skip)
    assert in_fp8(model) == [f"{name}.weight" for name in quantized]


@pytest.mark.parametrize("name", ["lm_head", "classifier"])
def test_a_head_is_known_by_its_name(name):
    inner = nn.ModuleDict({"output": nn.Linear(8, 8)})
    model = convert(nn.ModuleDict({"layer": inner, name: nn.Linear(8, 8)}), E4M3)
    assert in_fp8(model) == ["layer.output.weight"]
    assert type(model[name]) is Linear


def test_a_head_is_known_inside_a_wrapper():
    model = nn.ModuleDict({"body": nn.Linear(8, 8), "classifier": nn.Linear(8, 8)})
    convert(torch.compile(model, backend="eager"), E4M3)
    assert in_fp8(model) == ["body.weight"]


def test_layers_that_share_a_weight_share_its_fp8_form():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    model = convert(nn.Sequential(first, second, first), E4M3).half()
    assert first.weight is second.weight
    assert in_fp8(model) == ["0.weight"]


def test_a_weight_that_is_tied_again_is_not_scaled():
    model = convert(Tiny(), E4M3, skip=())
    model.unembed.weight = model.embed.weight
    with pytest.raises(TypeError, match="weight has been replaced"):
        model(TOKENS)


def test_layers_that_may_compute_anything_are_left_alone():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched, marked = nn.Linear(8, 8), nn.Linear(8, 8)
    patched.forward, marked.weight_scale = torch.relu, None
    with pytest.warns(UserWarning, match="no plain torch.nn.Linear"):
        model = convert(nn.Sequential(Doubling(8, 8), patched, marked), E4M3)
    assert [type(each) for each in model] == [Doubling, nn.Linear, nn.Linear]


@pytest.mark.parametrize(
    "read",
    [
        lambda self: self.experts[0].weight,
        lambda self: sum(each.weight for each in self.experts),
        lambda self: self.weight_of(self.experts[0]),
    ],
)
def test_a_weight_read_indirectly_is_not_quantised(read):
    class Mixture(nn.Module):
        mixed = read

        def __init__(self):
            super().__init__()
            self.experts, self.gate = nn.ModuleList([nn.Linear(8, 8)]), nn.Linear(8, 8)
            nn.init.eye_(self.gate.weight)

        def weight_of(self, layer):
            return layer.weight

        def forward(self, x):
            return self.gate(x) @ self.mixed()

    with pytest.warns(UserWarning, match="experts.0"):
        assert in_fp8(convert(Mixture(), E4M3)) == ["gate.weight"]


def test_weights_that_other_code_reads_are_not_quantised():
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    pruned = prune.identity(nn.Linear(16, 16), "weight")
    model = nn.Sequential(encoder, pruned, nn.Linear(16, 16)).eval()
    x = torch.randn(2, 3, 16)
    wanted = model(x)
    with pytest.warns(UserWarning, match="3 layers are left unquantised.*0.linear1, 0.linear2, 1"):
        convert(model, E4M3)
    assert in_fp8(model) == ["2.weight"]
    with torch.no_grad():
        assert_near(model(x), wanted, 0.06)


@pytest.mark.parametrize(
    ("last", "settings", "error", "message"),
    [
        ({"dtype": torch.float64}, {}, TypeError, "the dtype of 1 must be one of"),
        ({}, {"dtype": BF16}, TypeError, "dtype must be one of.*e4m3fn"),
        ({}, {"dtype": E4M3, "block": (64, 64)}, ValueError, "block must be one of"),
        ({}, {"activations": True}, ValueError, "need an FP8 dtype"),
        ({}, {"dtype": E4M3, "activations": E4M3}, TypeError, "True or False"),
        ({}, {"skip": ["0", "lm_haed"]}, ValueError, "'lm_haed', which matches no module"),
        ({}, {"skip": [0]}, TypeError, "skip must hold names"),
        ({}, {"skip": 0}, TypeError, "skip must be names"),
        ({}, {"policy": "streamk"}, ValueError, "unknown policy"),
        ({}, {"activation": "relu"}, TypeError, "no option 'activation'"),
    ],
)
def test_a_failing_conversion_changes_nothing(last, settings, error, message):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, **last))
    with pytest.raises(error, match=message):
        convert(model, **settings)
    assert [type(each) for each in model] == [nn.Linear] * 2


def test_a_weight_that_cannot_be_quantised_changes_nothing():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(9)))
    model[8].weight = nn.Parameter(torch.eye(8).to_sparse())
    with pytest.raises(TypeError, match="dense"):
        convert(model, E4M3)
    assert {type(each) for each in model} == {nn.Linear}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(8, 300)}, TypeError, "weight's dtype"),
        ({"scale": torch.ones(1, 8)}, ValueError, r"\(8,\), \(8, 1\), \(8, 3\) or \(1, 3\)"),
        ({"scale": torch.ones(8, device="meta")}, ValueError, "scale on meta"),
        ({"scale": torch.ones(8).byte()}, TypeError, "scale's dtype"),
        ({"scale": None}, TypeError, "scale must be a number or a tensor"),
        ({"bias": torch.ones(300)}, ValueError, r"bias must have shape \(8,\)"),
    ],
)
def test_a_bad_checkpoint(change, error, message):
    with pytest.raises(error, match=message):
        Linear.from_quantized(**{"weight": torch.ones(8, 300).to(E4M3), "scale": 1.0, **change})


def test_an_input_cast_to_the_weights_dtype_is_refused():
    layer = Linear(8, 8, dtype=E4M3)
    with pytest.raises(TypeError, match="takes FP16, BF16 or FP32 input"):
        layer(torch.ones(2, 8).to(layer.weight.dtype))


class Doubled(nn.Module):
    def forward(self, tensor):
        return 2 * tensor


def replace(layer, name):
    setattr(layer, name, nn.Parameter(2 * getattr(layer, name)))


def swap_data(layer, name):
    getattr(layer, name).data = 2 * getattr(layer, name).data


def parametrise(layer, name):
    parametrize.register_parametrization(layer, name, Doubled())


def prune_half(layer, name):
    prune.l1_unstructured(layer, name, 0.5)


@pytest.mark.parametrize("options", [{}, {"policy": "stream_k"}])
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("change", [replace, swap_data, parametrise, prune_half])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_follows_its_tensors(compiled, change, name, options):
    stock, x = nn.Linear(8, 4), torch.randn(3, 8)
    layer = convert(copy.deepcopy(stock), **options)
    layer(x)
    for each in (stock, layer):
        change(each, name)
    torch.compiler.reset()
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    got, wanted = call(x), stock(x)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(
        torch.autograd.grad(got.sum(), list(layer.parameters())),
        torch.autograd.grad(wanted.sum(), list(stock.parameters())),
    )


@pytest.mark.parametrize("dtype", [None, E4M3])
@torch.no_grad()
def test_a_functional_call_uses_the_tensors_given(dtype):
    layer, other = (Linear(8, 4, dtype=dtype) for _ in range(2))
    x = torch.randn(3, 8)
    own = layer(x)
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(), x), other(x))
    assert torch.equal(layer(x), own)


def test_an_fp8_weight_without_scales_is_refused():
    layer = Linear(8, 4).to(E4M3)
    with pytest.raises(TypeError, match="must have one"):
        layer(torch.ones(2, 8, dtype=BF16))


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0.005), (E4M3, 0.03)])
@torch.no_grad()
def test_llama_gives_the_same_logits(llama, dtype, tolerance):
    tokens = torch.randint(64, (2, 12))
    wanted = llama.bfloat16()(tokens).logits
    convert(llama, dtype)
    assert {type(each) for each in llama.modules() if isinstance(each, nn.Linear)} == {Linear}
    assert len(in_fp8(llama)) == (14 if dtype else 0)
    assert_near(llama(tokens).logits, wanted, tolerance)


def test_llama_trains_with_the_same_losses(llama):
    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(10):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    tokens = torch.randint(64, (2, 12))
    ours = list(losses(convert(copy.deepcopy(llama))))
    assert ours == pytest.approx(list(losses(llama)), rel=1e-4)
    assert ours[-1] < ours[0] / 2
