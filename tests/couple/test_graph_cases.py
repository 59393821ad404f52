"""Graph networks, bags of embeddings and einops."""

import pytest
import torch
import torch.nn.functional as F
from support import Net, check_growth, conv, images
from torch import nn
from torch.testing import assert_close

import growkit


def graph(nodes=6, edges=24):
    pairs = torch.stack([torch.randint(nodes, (edges,)), (torch.arange(edges) % nodes).sort().values])
    return torch.randn(nodes, 3, dtype=torch.float64), pairs


def spread(index, like):
    return index.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


def scatter(source, index, count, reduce="sum"):
    empty = source.new_zeros((count, *source.size()[1:]))
    return empty.scatter_reduce_(0, spread(index, source), source, reduce, include_self=False)


def mean_by_count(x, messages, to):
    count = x.new_zeros(len(x)).scatter_add_(0, to, x.new_ones(len(to))).clamp(min=1)
    return scatter(messages, to, len(x)) / spread(count, x)


def add_in_place(x, messages, to):
    total = torch.zeros(x.shape, dtype=x.dtype)
    total[to] += messages
    return total


def sparse_product(x, messages, to):
    places = torch.stack([to, torch.arange(len(to))])
    return torch.sparse.mm(
        torch.sparse_coo_tensor(places, x.new_ones(len(to)), check_invariants=True), messages
    )


LINEAR = {
    "scatter_add": lambda x, m, to: torch.scatter_add(x, 0, to[:, None].expand(-1, m.size(1)), m),
    "repeated index": lambda x, m, to: x.scatter_add(dim=0, index=to[:, None].repeat(1, m.shape[1]), src=m),
    "scatter": lambda x, m, to: x.scatter(0, spread(to[::4], m[::4]), m[::4]),
    "scatter mean": lambda x, m, to: scatter(m, to, x.size(0), "mean"),
    "mean by count": mean_by_count,
    "index_add": lambda x, m, to: x.index_add(0, to, m, alpha=0.5),
    "index_put": lambda x, m, to: x.index_put((to,), m, accumulate=True),
    "index_fill": lambda x, m, to: x.index_fill(0, to[:1], 0),
    "in place": add_in_place,
    "gather": lambda x, m, to: m.gather(0, spread(to, m)),
    "segments": lambda x, m, to: torch.segment_reduce(m, "sum", lengths=to.bincount()),
    "repeats": lambda x, m, to: x.repeat_interleave(to.bincount(), dim=0) + m,
    "sparse": sparse_product,
}
OTHERS = {
    "amax": lambda x, m, to: scatter(m, to, x.size(0), "amax"),
    "prod": lambda x, m, to: scatter(m, to, x.size(0), "prod"),
    "index_reduce": lambda x, m, to: x.index_reduce(0, to, m, "amin", include_self=False),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", LINEAR | OTHERS)
def test_messages_are_aggregated_beside_growing_channels(name):
    def forward(m, x, edges):
        x = m.embed(x)
        return m.head(m.norm((LINEAR | OTHERS)[name](x, x[edges[0]], edges[1])).tanh())

    norm = nn.LayerNorm(8) if name in LINEAR else nn.Identity()
    model = Net(forward, embed=nn.Linear(3, 8), norm=norm, head=nn.Linear(8, 2))
    grown = check_growth(model, graph())
    assert grown.embed.out_features == 11
    larger = graph(9, 36)
    assert_close(grown(*larger), model(*larger))


@pytest.mark.parametrize(("heads", "joined"), [(1, True), (2, True), (2, False)])
def test_graph_attention(heads, joined):
    def forward(m, x, edges):
        source, to = edges
        x = m.embed(x).view(-1, m.heads, m.width)
        score = F.leaky_relu((x * m.left).sum(-1)[source] + (x * m.right).sum(-1)[to], 0.2)
        weight = (score - scatter(score.detach(), to, len(x), "amax")[to]).exp()
        weight = weight / (scatter(weight, to, len(x)).index_select(0, to) + 1e-16)
        x = scatter(weight.unsqueeze(-1) * x[source], to, len(x))
        return m.head(F.elu(x.view(-1, m.heads * m.width) if joined else x.mean(1)))

    left, right = (nn.Parameter(torch.randn(1, heads, 4)) for _ in range(2))
    layers = {"embed": nn.Linear(3, heads * 4), "head": nn.Linear(heads * 4 if joined else 4, 2)}
    model = Net(forward, heads=heads, width=4, left=left, right=right, **layers)
    grown = growkit.expand(model.double(), graph(), channels=3, strict=True)
    assert grown.embed.out_features > heads * 4
    larger = graph(9, 36)
    assert_close(grown(*larger), model(*larger))


def test_channels_that_an_index_places_are_held():
    def forward(m, x, index):
        x = m.b(m.a(x).tanh())
        return m.c(x.scatter(1, index, x[:, :2]))

    model = Net(forward, a=nn.Linear(3, 6), b=nn.Linear(6, 5), c=nn.Linear(5, 2))
    check_growth(model, (torch.randn(4, 3), torch.tensor([[3, 4]] * 4)), held=["b"])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_of_embeddings(mode):
    bag = nn.EmbeddingBag(9, 4, mode=mode, padding_idx=2)
    model = Net(lambda m, ids, starts: m.head(m.bag(ids, starts)), bag=bag, head=nn.Linear(4, 2))
    grown = check_growth(model, (torch.arange(9), torch.tensor([0, 3, 7])))
    assert grown.bag.embedding_dim == 7
    assert not grown.bag.weight[2, 4:].any()


def test_einops_functions_grow_after_a_plain_call_and_leave_their_cache_clean():
    einops = pytest.importorskip("einops")

    def forward(m, x):
        x = einops.rearrange(m.stem(x), "b c h w -> b (h w) c")
        x, shapes = einops.pack([einops.repeat(m.token, "c -> b c", b=x.shape[0]), x], "b * c")
        q, k, v = einops.rearrange(m.qkv(x), "b n (three h d) -> three b h n d", three=3, h=m.heads)
        weights = einops.einsum(q, k, "b h i d, b h j d -> b h i j").softmax(-1)
        _, x = einops.unpack(m.out(einops.rearrange(weights @ v, "b h n d -> b n (h d)")), shapes, "b * c")
        return m.head(einops.reduce(x.tanh(), "b n c -> b c", "mean"))

    layers = {"qkv": nn.Linear(6, 24, bias=False), "out": nn.Linear(8, 5), "head": nn.Linear(5, 2)}
    model = Net(forward, stem=conv(3, 6), token=nn.Parameter(torch.randn(6)), heads=2, **layers)
    model(x := images(side=3))
    grown = check_growth(model, x)
    assert (grown.heads, grown.stem.out_channels, grown.out.out_features) == (3, 9, 8)
    assert type(einops.parse_shape(x, "b _ _ _")["b"]) is int
    assert check_growth(model, x).heads == 3


def test_einops_layers_follow_the_sizes_that_they_were_given():
    layers = pytest.importorskip("einops.layers.torch")
    model = nn.Sequential(
        conv(3, 6),
        layers.Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2, c=6),
        nn.Linear(24, 5),
        nn.Tanh(),
        layers.EinMix("b n c -> b n d", weight_shape="c d", bias_shape="d", c=5, d=4),
        layers.Reduce("b n c -> b c", "max"),
        nn.Linear(4, 12),
    )
    grown = check_growth(model, images())
    assert grown[1].axes_lengths == {"p": 2, "q": 2, "c": 9}
    assert grown[4].weight.shape == (8, 7)
