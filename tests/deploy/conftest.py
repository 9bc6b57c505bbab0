import os

import pytest

from containers import remove_everything


@pytest.fixture(scope="module", autouse=True)
def no_containers():
    if os.environ.get("STAGE") != "test":
        pytest.exit("Run these with `make test-deploy`, which gives them their own network and container storage.", 2)
    remove_everything()
    yield
    remove_everything()
