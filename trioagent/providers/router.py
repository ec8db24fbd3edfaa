"""Sends each model call to its provider, and is the one place where a failed one is retried."""

import dataclasses
import random
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext

import trio
from msgspec.structs import replace

from trioagent.engine.errors import AgentError, carried_failure, describe
from trioagent.engine.limits import Budget
from trioagent.engine.model import Model, ModelRequest, as_model
from trioagent.engine.services import OnDelta, Provider
from trioagent.engine.tracing import Attributes, Tracer
from trioagent.providers.http import HTTPProvider
from trioagent.providers.pacing import Pacer
from trioagent.providers.transport import Transport
from trioagent.providers.vendors import VENDORS
from trioagent.schema.events import Retrying
from trioagent.schema.failures import ProviderFailed
from trioagent.schema.messages import ModelResponse


class Router:
    """Chooses by prefix: the host's `own` providers, then its `default`, then the built-in ones."""

    def __init__(
        self,
        transport: Transport,
        tracer: Tracer,
        budget: Budget,
        own: Mapping[str, Provider],
        default: Provider | None,
    ) -> None:
        vendors = VENDORS.items() if default is None else ()
        self._providers = {p: HTTPProvider(vendor, transport) for p, vendor in vendors} | dict(own)
        self._default = default
        self._tracer = tracer
        self._budget = budget
        self._pacers: dict[object, Pacer] = {}

    def check(self, model: Model, *, needs_cost: bool = False) -> None:
        for each in _with_fallbacks(model):
            provider, reports_cost = self._provider(each), False
            if isinstance(provider, HTTPProvider):
                provider.check(each)
                reports_cost = VENDORS[each.prefix].reports_cost
            if needs_cost and each.price is None and not reports_cost:
                raise ValueError(
                    f"A cost limit cannot be enforced: the price of {each.id} is unknown. "
                    "Give it one with Model(..., price=Price(input=..., output=...))."
                )

    async def complete(
        self, request: ModelRequest, on_delta: OnDelta | None = None
    ) -> ModelResponse:
        waiting, failures = _with_fallbacks(request.model)[1:], 0
        while True:
            try:
                return await self._attempt(request, on_delta, failures)
            except AgentError as error:
                failure, failures = error.failure, failures + 1
                if not isinstance(failure, ProviderFailed):
                    raise
                delay = _delay(request, failure, failures)
                if delay is None:
                    if not waiting or failure.kind == "overflow":  # that is for compaction to mend
                        raise
                    request, delay, failures = (
                        dataclasses.replace(request, model=waiting.pop(0)),
                        0.0,
                        0,
                    )
            if on_delta:
                await on_delta(Retrying(failure, delay))
            await trio.sleep(delay)

    async def _attempt(
        self, request: ModelRequest, on_delta: OnDelta | None, retry: int
    ) -> ModelResponse:
        model = request.model
        attributes: Attributes = {"gen_ai.request.model": model.name, "trioagent.retry": retry}
        async with self._pacer(model):
            if spent := self._budget._refusal():  # by others, while this call waited
                raise AgentError(spent)
            with self._tracer.span("provider_attempt", attributes):
                try:
                    response = await self._provider(model).complete(request, on_delta)
                    usage = response.usage
                except Exception as error:
                    failure = carried_failure(error) or ProviderFailed(describe(error))
                    if isinstance(failure, ProviderFailed):
                        failure = replace(failure, model=model.name, provider=model.prefix)
                    cause = error.__cause__ if isinstance(error, AgentError) else error
                    raise AgentError(failure) from cause
        if usage and usage.cost is None and model.price:
            usage = replace(usage, cost=model.price.of(usage))
        return replace(response, usage=usage, model=response.model or model.id)

    def _pacer(self, model: Model) -> AbstractAsyncContextManager[None]:
        if model.rpm is None and model.max_concurrent is None:
            return nullcontext()
        key = model.id, model.base_url, model.api_key, model.rpm, model.max_concurrent
        if key not in self._pacers:
            self._pacers[key] = Pacer(model.rpm, model.max_concurrent)
        return self._pacers[key].turn()

    def _provider(self, model: Model) -> Provider:
        provider = self._providers.get(model.prefix, self._default)
        if provider is None:
            raise ValueError(
                f'No provider serves the model {model.id!r}. Write it as "prefix:name", with one '
                f"of these prefixes: {', '.join(self._providers)}; or add your own with "
                "open_services(providers=...)."
            )
        return provider


def _with_fallbacks(model: Model) -> list[Model]:
    return [model, *(m for each in model.fallbacks for m in _with_fallbacks(as_model(each)))]


def _delay(request: ModelRequest, failure: ProviderFailed, failures: int) -> float | None:
    """How long to wait before the same model is tried again; None if it should not be."""
    model = request.model
    if failure.kind not in ("rate_limit", "unavailable") or failures > model.retries:
        return None
    # Jitter that differs between sessions, and is the same when a test is run again.
    jitter = random.Random(f"{request.session} {len(request.history)} {failures}").random()
    if (asked := failure.retry_after) is not None:
        return min(asked + jitter / 4, model.max_wait) if asked <= model.max_wait else None
    first = 4 if failure.kind == "rate_limit" else 1
    return min(first * 2.0 ** min(failures - 1, 16), model.max_wait) * (1 + jitter) / 2
