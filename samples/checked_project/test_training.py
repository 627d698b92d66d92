import pytest
from train import train


# The marker is the assertion: it fails the test on whatever gradblame.toml does not allow.
@pytest.mark.gradblame
def test_every_parameter_learns():
    train(steps=3)
