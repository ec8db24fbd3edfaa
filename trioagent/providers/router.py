"""Sends each model call to its provider."""

from collections.abc import Mapping
from contextlib import nullcontext

import trio
from msgspec.structs import replace

from trioagent.engine.errors import AgentError, carried_failure, describe
from trioagent.engine.model import Model, ModelRequest
from trioagent.engine.services import OnDelta, Provider
from trioagent.engine.tracing import Tracer
from trioagent.providers.http import HTTPProvider
from trioagent.providers.transport import Transport
from trioagent.providers.vendors import VENDORS
from trioagent.schema.failures import ProviderFailed
from trioagent.schema.messages import ModelResponse


class Router:
    """Chooses by prefix: the host's `own` providers, then its `default`, then the built-in ones."""

    def __init__(
        self,
        transport: Transport,
        tracer: Tracer,
        own: Mapping[str, Provider],
        default: Provider | None,
    ) -> None:
        vendors = VENDORS.items() if default is None else ()
        self._providers = {p: HTTPProvider(vendor, transport) for p, vendor in vendors} | dict(own)
        self._default = default
        self._tracer = tracer
        self._slots: dict[tuple[str, str | None, int], trio.Semaphore] = {}

    def check(self, model: Model, *, needs_cost: bool = False) -> None:
        provider = self._provider(model)
        reports_cost = False
        if isinstance(provider, HTTPProvider):
            provider.check(model)
            reports_cost = VENDORS[model.prefix].reports_cost
        if needs_cost and model.price is None and not reports_cost:
            raise ValueError(
                f"A cost limit cannot be enforced: the price of {model.id} is unknown. "
                "Give it one with Model(..., price=Price(input=..., output=...))."
            )

    async def complete(
        self, request: ModelRequest, on_delta: OnDelta | None = None
    ) -> ModelResponse:
        model = request.model
        async with self._slot(model):
            with self._tracer.span("provider_attempt", {"gen_ai.request.model": model.name}):
                response = await self._attempt(request, on_delta)
        usage = response.usage
        if usage and usage.cost is None and model.price:
            usage = replace(usage, cost=model.price.of(usage))
        return replace(response, usage=usage, model=response.model or model.id)

    async def _attempt(self, request: ModelRequest, on_delta: OnDelta | None) -> ModelResponse:
        model = request.model
        try:
            return await self._provider(model).complete(request, on_delta)
        except Exception as error:
            failure = carried_failure(error) or ProviderFailed(describe(error))
            if isinstance(failure, ProviderFailed):
                failure = replace(failure, model=model.name, provider=model.prefix)
            cause = error.__cause__ if isinstance(error, AgentError) else error
            raise AgentError(failure) from cause

    def _slot(self, model: Model) -> trio.Semaphore | nullcontext[None]:
        if model.max_concurrent is None:
            return nullcontext()
        key = model.id, model.base_url, model.max_concurrent
        return self._slots.setdefault(key, trio.Semaphore(model.max_concurrent))

    def _provider(self, model: Model) -> Provider:
        provider = self._providers.get(model.prefix, self._default)
        if provider is None:
            raise ValueError(
                f'No provider serves the model {model.id!r}. Write it as "prefix:name", with one '
                f"of these prefixes: {', '.join(self._providers)}; or add your own with "
                "open_services(providers=...)."
            )
        return provider
