"""How the published checkpoints store a matrix, as name -> (dtype, shape) for `tables.write_sparse`."""


def fp8(name, outputs, inputs, block=32):
    return {
        f"{name}.weight": ("F8_E4M3", [outputs, inputs]),
        f"{name}.scale": ("F8_E8M0", [outputs // block, inputs // block]),
    }


def fp4(name, outputs, inputs):
    return {f"{name}.weight": ("I8", [outputs, inputs // 2]), f"{name}.scale": ("F8_E8M0", [outputs, inputs // 32])}


def bf16(name, *shape, bias=False):
    return {f"{name}.weight": ("BF16", list(shape))} | ({f"{name}.bias": ("BF16", [shape[0]])} if bias else {})
