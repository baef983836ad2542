"""moto in this process, with what it lacks: UpdateEndpoint, slow or failing starts, and the service's constraints."""

import re
from types import SimpleNamespace

import boto3
from botocore.exceptions import ClientError
from botocore.validate import validate_parameters

REGION = "us-west-2"


def check_call(value, shape):
    """botocore checks names, types and minima before it sends. The service also checks choices, maxima and patterns."""
    validate_parameters(value, shape) if shape.type_name == "structure" else None
    limits = shape.metadata
    size = value if isinstance(value, int | float) else len(value) if isinstance(value, str | list | dict) else 0
    assert size <= limits.get("max", size) and value in limits.get("enum", [value]), (shape.name, value)
    if isinstance(value, str) and "pattern" in limits:
        assert re.fullmatch(limits["pattern"].replace(r"\p{ASCII}", r"[\x00-\x7f]"), value), (shape.name, value)
    if shape.type_name == "structure":
        for name, item in value.items():
            check_call(item, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            check_call(item, shape.member)


class SageMaker:
    """`outcome` is how the next start or rollout ends, after one description in which it is still under way."""

    def __init__(self):
        self.session = boto3.Session("testing", "testing", region_name=REGION)
        self.calls, self.outcome, self._next = [], "succeeds", None
        self.session.events.register("before-parameter-build", self._record)
        self.session.events.register("before-call.sagemaker.UpdateEndpoint", self._update)
        self.session.events.register("after-call.sagemaker.CreateEndpoint", self._create)
        self.session.events.register("after-call.sagemaker.DescribeEndpoint", self._advance)

    def made(self, operation):
        return [parameters for name, parameters in self.calls if name == operation]

    def endpoint(self, name):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.sagemaker.models import sagemaker_backends

        return sagemaker_backends[DEFAULT_ACCOUNT_ID][REGION].endpoints[name]

    def _record(self, params, model, **_):
        if model.service_model.service_name != "s3":
            check_call(params, model.input_shape)
        self.calls.append((model.name, dict(params)))

    def _create(self, **_):
        endpoint = self.endpoint(self.made("CreateEndpoint")[-1]["EndpointName"])
        endpoint.endpoint_status = "Creating"
        ended = {"endpoint_status": "Failed", "failure_reason": "the ping check failed"}
        self._next = endpoint, {"endpoint_status": "InService"} if self.outcome == "succeeds" else ended

    def _update(self, **_):
        call = self.made("UpdateEndpoint")[-1]
        if self.outcome == "is refused":
            raise ClientError({"Error": {"Code": "ResourceLimitExceeded", "Message": "No quota"}}, "UpdateEndpoint")
        endpoint = self.endpoint(call["EndpointName"])
        endpoint.endpoint_status = "Updating"
        if self.outcome == "is interrupted":
            raise KeyboardInterrupt
        ended = {
            "succeeds": {"endpoint_status": "InService", "endpoint_config_name": call["EndpointConfigName"]},
            "rolls back": {"endpoint_status": "InService", "failure_reason": "an alarm went off"},
            "fails to roll back": {"endpoint_status": "UpdateRollbackFailed"},
            "never ends": {},
        }
        self._next = endpoint, ended[self.outcome]
        return SimpleNamespace(status_code=200), {"EndpointArn": endpoint.arn}

    def _advance(self, **_):
        if self._next:
            vars(self._next[0]).update(self._next[1])
        self._next = None
