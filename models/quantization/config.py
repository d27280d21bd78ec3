"""Reads config.json's `quantization_config`, and refuses by name what is not supported."""

from models.files.json_config import Settings, one_of
from models.quantization.formats import Awq, CompressedTensors, Gptq, Packing
from models.quantization.fp8_blocks import Fp8Blocks
from models.quantization.mxfp4 import Mxfp4
from models.quantization.scheme import GROUP_SIZES

CONFIG_KEYS = "quantization_config", "compression_config"  # The second is an older name.


def parse_packing(config: Settings) -> Packing | None:
    key = next((key for key in CONFIG_KEYS if config.values.get(key)), None)
    if key is None:
        return None
    settings = config.section(key)
    parsers = {"gptq": _parse_gptq, "awq": _parse_awq, "compressed-tensors": _parse_compressed}
    parsers |= {"fp8": _parse_fp8, "mxfp4": _parse_mxfp4}
    method = settings.get("quant_method", str, "an unnamed method")
    if key == "compression_config":
        method = "compressed-tensors"
    if method.lower() not in parsers:
        raise settings.error(
            f"weights quantized with {method} are not supported; use {one_of(parsers)}"
        )
    return parsers[method.lower()](settings)


def _parse_gptq(settings: Settings) -> Packing:
    settings.refuse("is_marlin_format", "rotation", "adapter")
    # A rule that starts with "-:" only leaves some layers dense, which their tensors show.
    if rules := [rule for rule in settings.section("dynamic").values if not rule.startswith("-:")]:
        raise settings.error(f"dynamic may only exclude layers, but it has the rule {rules[0]!r}")
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    first = settings.choice(key, {"gptq": True, "gptq_v2": False}, "gptq")
    return Gptq(_bits(settings, "bits", 4, 8), _group_size(settings), first)


def _parse_fp8(settings: Settings) -> Packing:
    settings.choice("fmt", {"e4m3": None}, "e4m3")
    if settings.values.get("weight_block_size"):
        return _blocks(settings, "weight_block_size", "weight_scale_inv")
    return CompressedTensors("fp8", None, symmetric=True, packed=False, one_scale=True)


def _blocks(settings: Settings, key: str, scales: str) -> Packing:
    match block := settings.values.get(key):
        case [int(outputs), int(inputs)] if outputs > 0 and inputs in GROUP_SIZES:
            return Fp8Blocks("fp8", inputs, block_outputs=outputs, marker=scales)
    raise settings.error(f"{key} {block} is not supported; its inputs must be 32, 64 or 128")


def _parse_mxfp4(settings: Settings) -> Packing:
    return Mxfp4()


def _parse_awq(settings: Settings) -> Packing:
    for key in "version", "format", "checkpoint_format":
        settings.choice(key, {"gemm": None}, "gemm")
    if settings.get("backend", str, "").lower() == "llm-awq":
        raise settings.error("the backend llm-awq is not supported")
    return Awq(_bits(settings, "bits", 4), _group_size(settings))


def _parse_compressed(settings: Settings) -> Packing | None:
    settings.refuse("transform_config")
    settings.section("sparsity_config").choice("format", {"dense": None}, "dense")
    groups = settings.section("config_groups")
    weighted = [each for each in map(groups.section, groups.values) if each.values.get("weights")]
    packings = {_parse_group(each, settings) for each in weighted}
    if len(packings) > 1:
        raise groups.error(f"its groups must quantize weights alike, not in {len(packings)} ways")
    return next(iter(packings), None)  # With no group, only the cache is quantized.


def _parse_group(group: Settings, whole: Settings) -> Packing:
    settings = group if whole.values.get("format") in (None, "mixed-precision") else whole
    forms = {f"{kind}-quantized": kind == "pack" for kind in ("pack", "float", "int", "naive")}
    packed = settings.choice("format", forms)
    weights = group.section("weights")
    is_float = weights.choice("type", {"int": False, "float": True}, "int")
    strategies = "group", "channel", "tensor", *["block"] * is_float
    strategy = weights.choice("strategy", {name: name for name in strategies})
    bits = _bits(weights, "num_bits", 4, 8)
    symmetric = weights.get("symmetric", bool, True)
    if (is_float and packed) or not (packed or (symmetric and bits == 8)):
        kind = f"{'' if symmetric else 'asymmetric '}{'float' if is_float else 'int'}{bits}"
        raise weights.error(f"{kind} in the format {settings.values['format']} is not supported")
    if strategy == "block":
        return _blocks(weights, "block_structure", "weight_scale")
    group_size = _group_size(weights) if strategy == "group" else None
    return CompressedTensors(
        "fp8" if is_float else bits, group_size, symmetric, packed, strategy == "tensor"
    )


def _bits(settings: Settings, key: str, *known: int) -> int:
    if (bits := settings.get(key, int)) not in known:
        raise settings.error(f"{key} {bits} is not supported; it must be {one_of(known)}")
    return bits


def _group_size(settings: Settings) -> int | None:
    if (size := settings.get("group_size", int, 128)) not in (*GROUP_SIZES, -1):
        raise settings.error(f"group_size {size} is not supported; it must be 32, 64, 128 or -1")
    return None if size == -1 else size
