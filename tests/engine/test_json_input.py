import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from layerline.engine.requests import json_input
from layerline.engine.requests.json_input import TooManyValuesError, load_json


@given(st.lists(st.text('\\"[{,a', max_size=8), min_size=1, max_size=8), st.integers(1, 5))
def test_only_values_outside_strings_are_counted(texts, size):
    value = [[text] for text in texts]
    with patch.multiple(json_input, _SLICE=size, MAX_VALUES=2 * len(texts)):
        assert load_json(json.dumps(value), "it") == value
        with pytest.raises(TooManyValuesError):
            load_json(json.dumps([*value, {}]), "it")
