import pytest

torch = pytest.importorskip("torch")


def test_it_steps_as_pytorchs_class_does_and_goes_on_from_that_classes_state():
    from harness.backends.torch.adam import Adam

    torch.manual_seed(0)
    theirs = [torch.randn(shape, requires_grad=True) for shape in ((3, 2), (2,), (4,))]
    stock = torch.optim.Adam(theirs, lr=0.1)

    def descend(optimizer, parameters, used):
        sum(each.sin().sum() for each in parameters[:used]).backward()
        optimizer.step()

    descend(stock, theirs, 2)
    ours = [each.detach().clone().requires_grad_() for each in theirs]
    adam = Adam(ours)
    adam.lr, state = 0.1, stock.state_dict()["state"]
    adam.load({f"{n}.{key}": value for n, each in state.items() for key, value in each.items()})
    for used in (3, 1, 3):
        stock.zero_grad()
        descend(stock, theirs, used)
        descend(adam, ours, used)
    torch.testing.assert_close(ours, theirs)
    assert [adam.state()[f"{n}.step"] for n in range(3)] == [4, 3, 2]
    with pytest.raises(ValueError, match="fits no parameter"):
        adam.load({"0.exp_avg": torch.zeros(2)})
