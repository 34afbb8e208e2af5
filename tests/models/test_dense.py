"""The oneDNN route through dense layers, against torch's own."""

import pytest
import torch

from offline_rl.models import dense

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def always_onednn(monkeypatch):
    monkeypatch.setattr(dense, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(dense, "_LARGE_PRODUCT", 0)
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [(1,), (37,), (3, 5), (2, 3, 4)])
@pytest.mark.parametrize("layout", ["plain", "strided", "expanded"])
def test_values_and_two_orders_of_gradient_match(rows, layout):
    net, wide = dense.dense(7, (19, 1, 5)), torch.randn(*rows, 14, requires_grad=True)
    net[2].bias.data += 1

    def results():
        views = {"plain": wide[..., :7].clone(), "strided": wide[..., ::2]}
        outputs = net(views.get(layout, wide[..., :1].expand(*rows, 7)))
        (slope,) = torch.autograd.grad(outputs.sum(), wide, create_graph=True)
        loss = outputs.square().sum() + slope.square().sum()
        return outputs, slope, *torch.autograd.grad(loss, [wide, *net.parameters()])

    assert "Product" in net[0](torch.ones(2, 7)).grad_fn.name()
    ours = results()
    net.eval()
    assert all(values.any() for values in ours)
    torch.testing.assert_close(ours, results())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_loss_may_use_function_transforms():
    layer, features = dense.Linear(3, 2), torch.randn(1, 3)
    torch.testing.assert_close(torch.func.jacrev(layer)(features)[0, :, 0], layer.weight)
