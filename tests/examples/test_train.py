import pytest

from examples.train import train


@pytest.mark.slow
def test_the_loss_falls_and_the_load_stays_even():
    (first_error, _), *_, (error, balance) = train(100)
    assert error < first_error / 4
    assert balance < 1.1
