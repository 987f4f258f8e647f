"""Random formulas with reductions anywhere in them. `random_programs.py` has their calls, and judges them."""

from hypothesis import strategies as st

from support.random_programs import LEAVES, OPENINGS, RULES, filled

# The new holes are W, a float tensor of the whole shape, R, a statistic that broadcasts against it, N, an
# index into its last dimension, and D and E, one dimension and any number of them.
_PLAIN = ["sum", "sum", "mean", "mean", "amax", "amin", "logsumexp", "var", "std"]
_RULES = RULES | {
    "W": [
        ["(W + R)", "(W * R)", "(W - R)", "(W / (R.abs() + 1))", "(W * torch.rsqrt(R * R + 0.5))"],
        ["(W - R)", "(W * R)", "torch.where(W > R, W, S)", "torch.maximum(W, R)", "(W * R).tanh()"],
        ["(W + F)", "(W * y)", "(W * S)", "W.abs()", "W.sin()", "W.sigmoid()", "W.masked_fill(B, S)"],
        ["W.float()", "W.double()", "W.to(torch.bfloat16)", "W.half()", "W.type_as(x)", "W.detach()"],
        ["(W if T else W)", "(W if o is None else W * o)", "(W - R if T else W)"],
        [
            "W.softmax(D)",
            "nn.functional.log_softmax(W, dim=D)",
            "torch.softmax(W, D, dtype=torch.float32)",
            "nn.functional.layer_norm(W, x.shape[-1:])",
            "nn.functional.rms_norm(W, x.shape[-2:], eps=0.1)",
            "nn.functional.normalize(W, dim=D)",
        ],
        [
            "(W * torch.arange(x.shape[-1]))",
            "(W * nn.functional.one_hot(N[..., 0], x.shape[-1]))",
            "W.gather(-1, N)",
            "W.mT.softmax(-1).mT",
            "W.flip(E)",
            "W.unflatten(-1, (-1, 2)).softmax(D).flatten(-2)",
        ],
    ],
    "R": [
        [f"W.{name}(E, keepdim=True)" for name in _PLAIN],
        [f"W.{name}(D, keepdim=True)" for name in _PLAIN],
        [
            "W.sum()",
            "W.mean()",
            "W.max()",
            "W.min()",
            "W.var()",
            "W.norm()",
            "W.amax()",
            "y.sum()",
            "y.mean()",
        ],
        [
            "W.max(D, keepdim=True).values",
            "W.min(D, True)[0]",
            "W.tanh().prod(D, keepdim=True)",
            "W.norm(1, E, True)",
            "torch.linalg.vector_norm(W, dim=E, keepdim=True)",
            "torch.linalg.vector_norm(W, k, D, True)",
            "W.var(E, keepdim=True, correction=0)",
            "torch.var_mean(W, D, keepdim=True)[1]",
            "W.sum(D, keepdim=True, dtype=torch.float64)",
        ],
        ["W.sum(-1)[..., None]", "W.mean(0)", "W.amax(-2).unsqueeze(-2)", "W.mT.sum(-2).unsqueeze(-1)"],
        ["W[..., ::2].mean(-1, keepdim=True)", "W[..., 1:].amax(D, keepdim=True)[..., :1]"],
        ["W.sum(D, keepdim=True).flip(E)", "W.tile(2)[..., 1:].logsumexp(-1, keepdim=True)"],
        ["W.gather(-1, N[..., :1])", "W.gather(-1, W.argmin(-1, keepdim=True))"],
        ["(W > S).sum(E, keepdim=True).float()", "(W > R).any(D, keepdim=True).type_as(x)"],
        ["torch.cat((W, W), -1).mean(-1, keepdim=True)", "torch.stack((W, W)).amax(0)"],
        ["(R + R)", "(R * S)", "R.exp().clamp(max=9)", "(R if T else R)", "R.mean(D, keepdim=True)"],
    ],
    "N": [["W.argmax(-1, keepdim=True).expand_as(x)"]],
    "D": [["(-1 if T else 0)"]],
    "E": [["(-1 if T else (0, -1))"]],
}
_LEAVES = LEAVES | {
    "W": ["x", "x", "(x * y)"],
    "R": ["x.mean(-1, keepdim=True)", "x.amax(-1, keepdim=True)", "(x * x).sum(0, keepdim=True)"],
    "N": ["((n.long() + (x > 0)) % x.shape[-1])"],
    "D": ["-1", "-1", "-1", "0", "-2"],
    "E": ["-1", "-1", "0", "-2", "(0, -1)", "(-2, -1)"],
}
_ENDINGS = [
    *["W", "W", "W * R", "(W - R) * y", "R", "W, R", "W, W", "R, F", "R, R"],
    *["W.sum(E)", "W.mean(E) * R.sum()", "W.amax(E), W", "W.sum(-1).amax(0)", "W.std(D, keepdim=flag)"],
    *["W.argmax(D), W.argmin()", "(W > R).all(D), (I + (x > 0)).sum(E)", "(I * (x > 0)).amax(E), R"],
    "values, indices = W.max(D)\nvalues * S, indices",
    "deviation, mean = torch.std_mean(W, E)\ndeviation + mean",
    "h = W + y\n(h * R).to(x.dtype) / h.norm(2, -1, True).clamp(min=1), h",
    "torch.cat((W * R, W), dim=-1)",
    "torch.cat((W, W * S), dim=-1).softmax(-1)",
    "h = W * R\nh[..., ::2] * h[..., 1::2]",
    "nn.functional.cross_entropy(W.movedim(-1, 1), N[..., 0], ignore_index=1)",
]
# Each of these gives a W. The holes J and U are vectors of indices into the last dimension, and U's differ.
_INDEXED = [
    ["W[..., J]", "W.index_select(-1, J)", "W[..., J - x.shape[-1]]", "W.take_along_dim(N, -1)", "W.take(N)"],
    ["W.flatten()[N]", "W[N[..., 0].flatten()[0] % x.shape[0]].expand_as(x)", "W.mT[..., J, :].mT"],
    ["nn.functional.embedding(N[..., 0], W.flatten(0, -2)[:1].expand(x.shape[-1], -1), padding_idx=1)"],
    ["W.type_as(x).index_add(-1, J, W.type_as(x), alpha=k)", "W.type_as(x).scatter_add(-1, N, W.type_as(x))"],
    [
        "W.type_as(x).index_copy(-1, U, W.type_as(x)[..., :2])",
        "W.index_fill(-1, U, S)",
        "W.scatter(-1, N, 2)",
    ],
    [
        "W.flatten().float().index_put((N,), W.float(), accumulate=True).view_as(x)",
        "W.index_fill(-1, J[:3], W.mean())",
    ],
    [
        "nn.functional.pad(W, (1, -1))",
        "nn.functional.pad(W, (0, 0, -1, 1), value=0.3)",
        *(
            f"nn.functional.pad(W[None], (1, 1, 0, 0), mode='{mode}')[0, ..., 2:]"
            for mode in ("replicate", "reflect", "circular")
        ),
    ],
    [
        "W.diff(dim=-1, prepend=W[..., :1])",
        "torch.cat((W, W), -1)[..., 1 : x.shape[-1] + 1]",
        "W.roll(k, -1)",
    ],
    [
        "nn.functional.conv1d(W.float(), W.float().flatten(0, -2)[: x.shape[-2], None, :2], padding=1, groups=x.shape[-2])[..., 1:]"
    ],
    ["W.cumsum(D)", "W.tanh().cumprod(D)", "W.logcumsumexp(D)", "W.cummax(D).values", "W.cummin(D)[0]"],
    [
        "(W - W.topk(2).values[..., 1:])",
        "W.gather(-1, W.topk(1, largest=flag).indices).expand_as(x)",
        "(W > S).cumsum(D).type_as(x)",
    ],
]
_INDEXED_RULES = _RULES | {
    "W": _RULES["W"] + _INDEXED,
    "J": [["N.flatten(0, -2)[0]", "W.flatten(0, -2)[0].cummax(0).indices"]],
    "U": [["((torch.arange(2) + k) % x.shape[-1])"]],
}
_INDEXED_LEAVES = _LEAVES | {
    "J": [f"{_LEAVES['N'][0]}.flatten(0, -2)[-1]", "(torch.arange(x.shape[-1]) // 3)"],
    "U": ["(1 - torch.arange(2))"],
}
_WRITTEN = ["h = W.float() * 2\nh[..., U] = W.float()[..., :2]\nt = h", "h = W + 1\nh[..., J[:2]] = S\nt = h"]


@st.composite
def indexed_formulas(draw):
    """Formulas that index, read neighbours, scan or rank."""
    first = draw(st.sampled_from([*(f"t = {rule}" for rules in _INDEXED for rule in rules), *_WRITTEN]))
    lines = [draw(st.sampled_from(OPENINGS)), filled(draw, first, 1, _INDEXED_LEAVES, _INDEXED_RULES)]
    ending = draw(st.sampled_from(["t", "t * W", "t + W, W", "t * R", "t.sum(E), W", "(t * y).softmax(D)"]))
    leaves = _INDEXED_LEAVES | {"W": ["t", *_LEAVES["W"]]}
    return "\n".join(filter(None, [*lines, filled(draw, ending, 2, leaves, _INDEXED_RULES)]))


@st.composite
def row_formulas(draw):
    lines, leaves = [draw(st.sampled_from(OPENINGS))], dict(_LEAVES)
    for index in range(draw(st.integers(0, 2))):
        kind = draw(st.sampled_from("WWR"))
        lines.append(f"t{index} = {filled(draw, kind, 2, leaves, _RULES)}")
        leaves[kind] = [f"t{index}"] * 3 + leaves[kind]
    lines.append(filled(draw, draw(st.sampled_from(_ENDINGS)), 2, leaves, _RULES))
    return "\n".join(filter(None, lines))
