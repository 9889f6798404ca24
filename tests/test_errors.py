import pytest

import fieldlens as fl
from fieldlens.errors import prefix_errors_with


def test_prefix_errors_with_keeps_class_and_option_names_of_missing_option_error():
    with (
        pytest.raises(fl.MissingOptionError, match=r"^q\.fits, u\.fits: no unit$") as raised,
        prefix_errors_with("q.fits", "u.fits"),
    ):
        raise fl.MissingOptionError("no unit", ["unit"])
    assert raised.value.option_names == ("unit",)
