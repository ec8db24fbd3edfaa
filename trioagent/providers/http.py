"""A provider made of a vendor's codec and the transport. One call is one attempt."""

import base64
from collections.abc import AsyncIterator
from typing import NamedTuple

import httpx
import trio
from msgspec.structs import replace

from trioagent.engine.errors import AgentError, describe, leaves
from trioagent.engine.model import Model, ModelRequest
from trioagent.engine.services import OnDelta
from trioagent.providers.errors import MAX_MESSAGE, refusal, wire_error
from trioagent.providers.reading import ResponseReader
from trioagent.providers.transport import Body, Transport
from trioagent.providers.vendors import Vendor
from trioagent.schema.failures import ProviderFailed
from trioagent.schema.messages import ModelResponse

MAX_ERROR_BYTES = 256 * 1024
_MAX_ENDPOINTS = 256


class _Endpoint(NamedTuple):
    base: httpx.URL
    headers: list[tuple[bytes, bytes]]
    secrets: list[str]
    urls: dict[str, httpx.URL]

    def url(self, path: str) -> httpx.URL:
        if path not in self.urls:
            own, _, query = path.partition("?")
            url = self.base.copy_with(path=self.base.path.rstrip("/") + own)
            self.urls[path] = url.copy_merge_params(query) if query else url
        return self.urls[path]


class HTTPProvider:
    def __init__(self, vendor: Vendor, transport: Transport) -> None:
        self._vendor = vendor
        self._transport = transport
        self._endpoints: dict[Model, _Endpoint] = {}

    def check(self, model: Model) -> None:
        if not model.name:
            raise ValueError(f'The model has no name: write it as "{model.prefix}:NAME".')
        self._endpoint(model)

    async def complete(
        self, request: ModelRequest, on_delta: OnDelta | None = None
    ) -> ModelResponse:
        endpoint = self._endpoint(request.model)
        status = None

        async def read(response: httpx.Response, body: AsyncIterator[bytes]) -> ModelResponse:
            nonlocal status
            if (status := response.status_code) != 200:
                raise refusal(await _start_of(body), status, response.headers)
            return await self._read(request, body, on_delta)

        try:
            return await self._transport.exchange(self._build(request, endpoint), read)
        except httpx.RequestError as error:
            message = f"{endpoint.base.netloc.decode()}: {_explain(error, request.model)}"
            untrusted = "CERTIFICATE_VERIFY_FAILED" in message  # trying again will not mend that
            failure = ProviderFailed(message, kind="protocol" if untrusted else "unavailable")
            raise AgentError(_for_the_user(failure, status, endpoint)) from error
        except AgentError as error:
            if not isinstance(error.failure, ProviderFailed):
                raise
            failure = error.failure
        # Raised out here so that the service's words, which may quote the key, are not chained.
        raise AgentError(_for_the_user(failure, status, endpoint))

    def _build(self, request: ModelRequest, endpoint: _Endpoint) -> httpx.Request:
        model = request.model
        path, body = self._vendor.dialect.encode(request, endpoint.base.host)
        silence = model.silence_timeout
        timeout = {"connect": model.connect_timeout, "read": silence, "write": silence}
        return httpx.Request(
            "POST",
            endpoint.url(path),
            headers=[*endpoint.headers, (b"content-length", b"%d" % len(body))],
            stream=Body(body),
            extensions={"timeout": timeout},
        )

    async def _read(
        self, request: ModelRequest, body: AsyncIterator[bytes], on_delta: OnDelta | None
    ) -> ModelResponse:
        decoder = self._vendor.dialect.decoder(request)
        reader, patience = ResponseReader(decoder), request.model.progress_timeout
        progress, progress_at = 0, trio.current_time()
        async for chunk in body:
            for delta in reader.feed(chunk):
                if on_delta:
                    await on_delta(delta)
            if decoder.done:
                break
            if decoder.progress != progress:
                progress, progress_at = decoder.progress, trio.current_time()
            elif trio.current_time() - progress_at > patience:
                raise wire_error(f"The model made no progress for {patience:g} s.", "unavailable")
        deltas, response = reader.end()
        for delta in deltas if on_delta else ():
            await on_delta(delta)  # type: ignore[misc]
        return response

    def _endpoint(self, model: Model) -> _Endpoint:
        if model not in self._endpoints:
            if len(self._endpoints) >= _MAX_ENDPOINTS:  # a host may make a model for each user
                self._endpoints.clear()
            self._endpoints[model] = _resolve(self._vendor, model)
        return self._endpoints[model]


def _resolve(vendor: Vendor, model: Model) -> _Endpoint:
    """Raises `ValueError` for settings that cannot work, without quoting any of them."""
    address, key = vendor.address(model), vendor.key(model)
    try:
        base = httpx.URL(address.strip())
    except (httpx.InvalidURL, ValueError):
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host:
        raise ValueError(f"The base URL for {model.id} must look like http://localhost:8080/v1.")
    if key is None and address == vendor.base_url and vendor.key_variables:
        raise ValueError(
            f"{model.id} needs an API key: set {' or '.join(vendor.key_variables)}, "
            "or give the model an api_key or a base_url."
        )

    headers = {"host": base.netloc.decode(), "content-type": "application/json"}
    headers["user-agent"] = "trioagent"
    headers |= vendor.dialect.headers(key)
    if base.userinfo:
        login = base64.b64encode(f"{base.username}:{base.password}".encode()).decode()
        headers["authorization"] = f"Basic {login}"
    extra = {"http-referer": model.referer, "x-title": model.title, **model.headers}
    headers |= {name.lower(): value.strip() for name, value in extra.items() if value}
    for name, value in headers.items():
        if not (name + value).isprintable() or not name.isascii():
            raise ValueError(f"The {name!r} header for {model.id} holds a control character.")
    if key and not key.isascii():
        raise ValueError(f"The API key for {model.id} holds a character that is not ASCII.")

    secrets = [key, base.password, *model.headers.values(), *base.params.values()]
    secrets += headers.get("authorization", "").split()[-1:]
    return _Endpoint(
        base.copy_with(userinfo=b""),
        [(name.encode(), value.encode()) for name, value in headers.items()],
        [each for each in secrets if each and len(each) >= 6],
        {},
    )


async def _start_of(body: AsyncIterator[bytes]) -> bytes:
    data = bytearray()
    with trio.move_on_after(10):
        async for chunk in body:
            data += chunk
            if len(data) > MAX_ERROR_BYTES:
                break
    return bytes(data[:MAX_ERROR_BYTES])


def _explain(error: httpx.RequestError, model: Model) -> str:
    match error:
        case httpx.ConnectTimeout():
            return f"no connection within {model.connect_timeout:g} s"
        case httpx.TimeoutException():
            return f"silent for {model.silence_timeout:g} s"
        case httpx.ConnectError():
            return f"cannot connect ({_root_cause(error)})"
    return f"the connection failed ({describe(error)})"


def _root_cause(error: BaseException) -> str:
    while cause := next(leaves(error)).__cause__ or next(leaves(error)).__context__:
        error = cause
    return describe(error)


def _for_the_user(failure: ProviderFailed, status: int | None, to: _Endpoint) -> ProviderFailed:
    message = failure.message
    for secret in to.secrets:
        message = message.replace(secret, "[hidden]")
    return replace(failure, message=message[:MAX_MESSAGE], status=status)
