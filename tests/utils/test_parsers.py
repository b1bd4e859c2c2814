import pytest
from parser_cases import PARSERS, check


@pytest.mark.parametrize("name", PARSERS)
def test_any_bytes_give_the_right_result_or_an_error_that_names_the_file(tmp_path, name):
    refused = [check(name, seed, tmp_path) for seed in range(300)]
    assert 0 < sum(refused) < len(refused)
