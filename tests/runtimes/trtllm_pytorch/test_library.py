"""What older versions of the library would do in silence is refused before they are asked."""

from types import SimpleNamespace

import pytest

from djl_neo.errors import InputError
from djl_neo.runtimes.requests.job import Job, Sampling
from djl_neo.runtimes.requests.schemas import RequestError
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.trtllm_pytorch.serve import Library


def test_a_finished_deployments_code_is_not_run_untrusted(host):
    host.install("tensorrt_llm", "1.2.0").model("tinyllama", auto_map={"AutoConfig": "mine.Config"})
    with pytest.raises(InputError, match="auto_map"):
        Library(host.folder, {}, ServingOptions())


@pytest.mark.parametrize("field", [{"presence_penalty": 1}, {"repetition_penalty": 1.1}, {"min_p": 0.1}, {"seed": 0}])
def test_sampling_that_the_library_ignores_is_refused(field):
    job = Job([1], 1, Sampling(temperature=1, **field))
    Library.check(SimpleNamespace(version=(1, 3)), job)
    with pytest.raises(RequestError, match=next(iter(field))):
        Library.check(SimpleNamespace(version=(1, 2)), job)
