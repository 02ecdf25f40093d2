"""Makes a blocking method and a coroutine out of one verb."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from moorage.client.exchange import Request, Steps
from moorage.model.errors import MoorageError

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[..., Any]


class Blocking(ABC):
    @abstractmethod
    def _ask(self, request: Request) -> bytes: ...


class Awaiting(ABC):
    @abstractmethod
    async def _ask(self, request: Request) -> bytes: ...


class verb(Generic[P, T]):  # noqa: N801 - a decorator
    """Marks a generator that yields requests, is sent their answers, and returns its value."""

    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        self.steps = steps

    if TYPE_CHECKING:  # the types of the methods that `with_verbs` puts in its place

        @overload
        def __get__(
            self, client: None, owner: type[Blocking]
        ) -> Callable[Concatenate[Any, P], T]: ...
        @overload
        def __get__(
            self, client: None, owner: type[Awaiting]
        ) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]: ...
        @overload
        def __get__(self, client: Blocking, owner: type) -> Callable[P, T]: ...
        @overload
        def __get__(self, client: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
        def __get__(self, client: object, owner: type) -> Any: ...


def with_verbs(make_method: Callable[[Method], Method]) -> Callable[[type[T]], type[T]]:
    """Replace each inherited verb with a plain function, which `help` and mocks understand."""

    def add_methods(client: type[T]) -> type[T]:
        for name, found in inspect.getmembers(client, lambda member: isinstance(member, verb)):
            method = wraps(found.steps)(make_method(found.steps))
            method.__qualname__ = f"{client.__name__}.{name}"
            _, *parameters = inspect.signature(found.steps).parameters.values()
            own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            method.__signature__ = inspect.Signature([own, *parameters])  # type: ignore[attr-defined]
            setattr(client, name, method)
        return client

    return add_methods


def blocking(make_steps: Method) -> Method:
    def method(client: Blocking, /, *args: Any, **kwargs: Any) -> Any:
        steps = make_steps(client, *args, **kwargs)
        try:
            request = next(steps)
            while True:
                try:
                    answer = client._ask(request)
                except MoorageError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(answer)
        except StopIteration as done:
            return done.value

    return method


def awaitable(make_steps: Method) -> Method:
    async def method(client: Awaiting, /, *args: Any, **kwargs: Any) -> Any:
        steps = make_steps(client, *args, **kwargs)
        try:
            request = next(steps)
            while True:
                try:
                    answer = await client._ask(request)
                except MoorageError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(answer)
        except StopIteration as done:
            return done.value

    return method
