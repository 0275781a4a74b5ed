import pytest

from h5pack import native


@pytest.fixture(params=range(3), ids=["baseline", "avx2", "avx512"])
def instruction_set(request):
    count = native.BUILT.count_instruction_sets()
    if request.param >= count:
        pytest.skip("this CPU lacks the instruction set")
    native.BUILT.use_instruction_set(request.param)
    yield
    native.BUILT.use_instruction_set(count - 1)
