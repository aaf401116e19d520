"""The base of users' nodes: rules for one case in plain NumPy, from which the rest are derived."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from factorgraph.engine import derivatives, linalg
from factorgraph.engine.cases import entry, over_cases
from factorgraph.engine.control import cond, each
from factorgraph.engine.tree import Array
from factorgraph.engine.user_code.auditing import Function, finite
from factorgraph.errors import GraphError
from factorgraph.expressions import Affine, Coefficient
from factorgraph.factor import Factor
from factorgraph.messages import discrete
from factorgraph.messages.elimination import HALF_LOG_TWO_PI, condition
from factorgraph.messages.gaussian import Gaussian, Moments, stack
from factorgraph.messages.nonlinear import quadrature, sigma_points
from factorgraph.messages.nonlinear.functions import argument_ports, port_rank, recordings
from factorgraph.nodes.custom.returns import as_gaussian, as_tilt, is_log, is_scaled, of_shape
from factorgraph.nodes.quadrature import adaptive, peaks
from factorgraph.partial_readings import Refusal, separates
from factorgraph.rules import Capabilities, Required
from factorgraph.variables import Ref

Case = dict[str, Any]
#: The rules that a subclass writes for one case, and schedules call on many.
WRAPPED = ("log_density", "tilted", "draw")
#: A narrow peak is looked for wherever an unknown port equals a known one, in up to so many places.
MOST_GUESSES = 4


class Node(Factor):
    """A factor whose rules are written for one case. Subclass it and define any of these.

    ``log_density(self, **ports)``
        The log of the factor. A vector of terms is summed. Gaussian beliefs about up to twelve
        components are tilted by it, by adaptive quadrature.
    ``tilted(self, **ports) -> log_mass, mean, cov``
        The moments of the unknown real ports, end to end, after multiplying their belief by the
        factor. Those ports arrive with a ``.mean`` and a ``.cov``.
    ``to_<port>(self, **other ports)``
        The factor as a function of one port, the others being known: a weight for each state, or
        ``mean, cov`` of a Gaussian, with a log scale as a third value if that is not zero.
    ``draw(self, noise, **ports but the child)``
        A value of the child, from standard normal noise.

    The constructor takes the ports by name, or in the order of the rules' arguments. A discrete
    variable arrives as a state number, a real one or an affine expression as a vector, and an
    array, a `Parameter` or a selection in its own shape. Set `child` to the name of the port that
    the factor is a distribution of, for the node to bring that variable into a chain.

    Examples
    --------
    >>> class Laplace(Node):
    ...     def log_density(self, y, x, scale):
    ...         return -abs(y - x) / scale - np.log(2 * scale)
    """

    #: The subclass's own `WRAPPED` rules, as it wrote them.
    _written: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init_subclass__(cls) -> None:
        own = {name: vars(cls)[name] for name in WRAPPED if name in vars(cls)}
        cls._written = {**cls._written, **own}
        cls.skips_gaps = not cls.linear  # a linear node predicts them, as `Normal` does
        for name in own:
            setattr(cls, name, _for_any_cases(name, own[name]))
        super().__init_subclass__()

    def __init__(self, *values: Any, **named: Any) -> None:
        names, kind = self._port_names(), type(self).__name__
        ports = dict(zip(names or (f"port{i}" for i in range(len(values))), values, strict=False))
        repeated = len(ports | named) < len(values) + len(named)
        ports = self._defaults() | ports | named
        if repeated or (names and set(ports) != set(names)):
            raise GraphError(
                f"{kind} has the ports {', '.join(names)}, as its rules' arguments say. Give each "
                f"once, not {len(values)} in order and {list(named)} by name."
            )
        if names and self.child is not None and self.child not in ports:
            raise GraphError(f"{kind}.child is {self.child!r}, which is none of {list(ports)}.")
        order = names or list(ports)
        given = argument_ports([ports[name] for name in order]).values()
        super().__init__(**dict(zip(order, given, strict=True)))
        if not self.has.tilted:
            self.child = None
            raise self.lacks("log_density", "tilted", "to_<port>", needed="at all")

    @property
    def resolution(self) -> float:
        """As for any factor: that of quadrature at a step, unless moments are in closed form."""
        return 0.0 if self.effort == 1 else adaptive.RESOLUTION

    @property
    def effort(self) -> int:
        """Roughly how many ordinary messages one of this node's costs in NumPy."""
        if self.linear or "tilted" in self._written:
            return 1
        sizes = [port.size or 1 for port in self.ports.values() if isinstance(port, Affine)]
        return 30 * 12 ** (min(max(sizes, default=1), 3) - 1)

    def rule(self, *names: Required, needed: str) -> tuple[Required, Callable[..., Any]]:
        """As for any factor, but `tilted` comes first unless the node is linear."""
        ordered = sorted(names, key=lambda name: name != "tilted" or self.linear)
        if {"draw", *self.has.names}.isdisjoint(names):
            raise self.lacks("log_density", needed=needed)
        return super().rule(*ordered, needed=needed)

    def described(self, port: str, case: Case, checked: bool = False) -> Array:
        """Return the log of the factor in one case, as the rule of one port has it."""
        message = self._message(port, case, checked)
        if isinstance(self.ports[port], Ref):
            return np.log(entry(message, case[port]))
        mean, cov, log_scale = message
        # A missing component reads as its own mean, under unit noise whose density is put back.
        gaps = np.isnan(case[port])
        noise = Gaussian.noise(np.where(gaps[..., None] | gaps, np.eye(len(cov)), cov))
        miss = noise + np.where(gaps, 0.0, mean - case[port])
        return log_scale + condition(miss).log_likelihood + HALF_LOG_TWO_PI * np.sum(1.0 * gaps)

    def _capabilities(self) -> Capabilities:
        """Count a rule that the subclass leaves to this class only where it can be derived."""
        dense = "log_density" in self._written or bool(self._port_rules)
        real = isinstance(self.ports.get(self.child or ""), Affine)
        possible = {
            "log_density": dense,
            "tilted": dense,
            "forward": dense and real,
            "tangent": real and self.child in self._port_rules,
            "draw": self.child in self._port_rules,
        }
        left: dict[str, Any] = {
            name: derivable
            for name, derivable in possible.items()
            if inspect.getattr_static(self, name) is vars(Node)[name]
        }
        return Capabilities.of(self)._replace(**left, derived=tuple(filter(left.get, left)))

    @property
    def _port_rules(self) -> list[str]:
        """The ports that have a rule, the child first."""
        found = [name for name in self.ports if hasattr(type(self), f"to_{name}")]
        return sorted(found, key=lambda name: name != self.child)

    def _signatures(self) -> Iterator[tuple[str, list[str], list[inspect.Parameter]]]:
        """Yield each rule's name, the port that it gives if any, and its arguments."""
        rules: list[tuple[Any, list[str]]]
        rules = [(rule, []) for name, rule in self._written.items() if name != "draw"]
        defined = dict.fromkeys(name for base in type(self).__mro__[::-1] for name in vars(base))
        ports = [name[3:] for name in defined if name.startswith("to_") and name != "to_saved"]
        for port in sorted(ports, key=lambda name: name != self.child):
            rules.append((getattr(type(self), f"to_{port}"), [port]))
        for rule, own in rules:
            yield rule.__qualname__, own, list(inspect.signature(rule).parameters.values())[1:]

    def _defaults(self) -> dict[str, Any]:
        every = (x for _, _, arguments in self._signatures() for x in arguments)
        return {x.name: x.default for x in every if x.default is not x.empty}

    def _port_names(self) -> list[str]:
        names: list[str] = []
        for rule, own, arguments in self._signatures():
            if any(argument.kind is argument.VAR_KEYWORD for argument in arguments):
                return []
            taken = [*own, *(argument.name for argument in arguments)]
            if names and set(taken) != set(names):
                raise GraphError(
                    f"{rule} is about the ports {', '.join(taken)}, but another rule "
                    f"is about {', '.join(names)}. Make them agree."
                )
            names = names or taken
        return names

    def _cases(self, ports: Mapping[str, Any]) -> dict[str, tuple[Array, int]]:
        """Return the known ports, each with the number of axes that one case has."""
        return {
            name: (value, port_rank(self.ports[name]))
            for name, value in ports.items()
            if not isinstance(value, Gaussian)
        }

    def _gaps(self, case: Case) -> dict[str, Array]:
        reals = (name for name, port in self.ports.items() if isinstance(port, Affine))
        return {name: np.isnan(case[name]) for name in reals if name in case}

    def _known_vectors(self, case: Case, part: slice) -> list[Array]:
        """Return the vectors of a part's size in the known ports, those of variables first."""
        n = part.stop - part.start
        names = [name for name in case if not isinstance(self.ports[name], Ref)]
        names.sort(key=lambda name: isinstance(self.ports[name], Coefficient))
        arrays = [case[name] for name in names if np.ndim(case[name]) and not case[name].size % n]
        return [row for array in arrays for row in array.reshape(-1, n)[:MOST_GUESSES]]

    def _unless_gap(
        self, case: Case, rule: Callable[[], Any], otherwise: Any, centre: Case | None = None
    ) -> Any:
        """Leave the factor out where a reading is missing, and refuse a part that it cannot use.

        Both results start with a log. `centre` has values of the other ports, where `rule` goes by
        the density.
        """
        if not (gaps := self._gaps(case)):
            return rule()

        def checked() -> Any:
            zero: Array = np.zeros(())
            for name in (name for name in gaps if gaps[name].size > 1):
                refusal = functools.partial(self._refusal, name, case, centre)
                zero = zero + cond(~gaps[name].any(), lambda: np.zeros(()), refusal)
            log, *others = rule()
            return log + zero, *others

        return cond(~np.stack([x.all() for x in gaps.values()]).any(), checked, lambda: otherwise)

    def _refusal(self, name: str, case: Case, centre: Case | None) -> Array:
        usable = np.bool_(centre is not None and [name] == self._port_rules[:1])
        if centre is not None and "log_density" in self._written:
            usable = separates(lambda x: self._terms(case | centre | {name: x}), case[name])
        cure = "Have log_density return a term for each component, not their sum; or write"
        return Refusal(self, name, f"{cure} the rule to_{name}").unless(usable)

    def _users(self, name: str, rule: Any, shaped: Callable[[Any], Any] = lambda x: x) -> Function:
        """Return one of the subclass's rules, followed by a check on the form of its result."""

        def plain(*args: Any, **case: Any) -> Any:
            node = self.as_called()
            own = rule if node is self else node._written.get(name) or getattr(type(node), name)
            return shaped(own(node, *args, **case))

        return Function(plain, f"rule {name}", self)

    def _one_density(self, case: Case, rule: Any = None, checked: bool = False) -> Array:
        """Return the log of the factor. Unless that is `checked`, it may be NaN."""
        rule = rule or self._written.get("log_density")
        if rule is None:
            return self.described(self._port_rules[0], case, checked)
        value = self._terms(case, rule, checked)
        # With a term for each component of a reading, a gap takes out only its own.
        for gaps in self._gaps(case).values():
            if gaps.size > 1 and gaps.shape == np.shape(value):
                value = np.where(gaps, 0.0, value)
        return np.sum(value)

    def _terms(self, case: Case, rule: Any = None, checked: bool = False) -> Array:
        rule = rule or self._written["log_density"]
        value = self._users("log_density", rule)((), case, is_log if checked else None)
        value = np.hstack(value) if isinstance(value, list | tuple) else value
        if value is None or np.ndim(value) > 1:
            found = None if value is None else f"shape {np.shape(value)}"
            raise GraphError(f"{rule.__qualname__} must return a number or a vector, not {found}.")
        return 1.0 * value

    def _message(self, port: str, case: Case, checked: bool = True) -> Any:
        own, name = self.ports[port], f"{type(self).__name__}.to_{port}"
        if isinstance(own, Ref):
            what = f"The weights from {name}"
            shaped = functools.partial(of_shape, shape=(own.variable.size,), what=what)
        else:
            n = own.size if isinstance(own, Affine) else np.size(case[port])
            shaped = functools.partial(as_gaussian, n=n or 1, name=name)
        rule = self._users(f"to_{port}", getattr(type(self), f"to_{port}"), shaped)
        sound = finite if isinstance(own, Ref) else lambda found: is_scaled(found[2], found[:2])
        return rule((), {k: x for k, x in case.items() if k != port}, sound if checked else None)

    def _log_density(self, _rule: Any = None, /, **ports: Any) -> Array:
        def one(case: Case) -> Array:
            density = functools.partial(self._one_density, case, _rule, checked=True)
            return self._unless_gap(case, lambda: (density(),), (np.zeros(()),), {})[0]

        return over_cases(one, self._cases(ports))

    def _tilted(self, _rule: Any = None, /, **ports: Any) -> tuple[Array, Array, Array]:
        unknown = {name: port for name, port in ports.items() if isinstance(port, Gaussian)}
        whole, parts = stack(list(unknown.values())), _slices(unknown)
        n, first = whole.size, next(iter(unknown))
        closed = len(unknown) == 1 and first in self._port_rules
        if _rule is None and not closed:
            self._require_few(n, ", ".join(unknown), "tilted")

        def one(case: Case) -> tuple[Array, Array, Array]:
            mean, cov = case.pop(" mean"), case.pop(" cov")
            root = linalg.root(cov)
            belief = Gaussian.of(mean, {"belief": root})

            def moments() -> tuple[Array, Array, Array]:
                if _rule is not None:
                    rule = self._users("tilted", _rule, lambda x: as_tilt(x, n, _rule.__qualname__))
                    beliefs = {name: belief[at] for name, at in parts.items()}
                    return rule((), case | beliefs, lambda found: is_scaled(found[0], found[1:]))
                if closed:
                    centre, spread, log_scale = self._message(first, case)
                    update = condition(belief + Gaussian.noise(spread) - centre, belief)
                    return log_scale + update.log_likelihood, *update.kept.moments()[:2]
                density = _pointwise(lambda x: self._one_density(case | _split(x, parts)))
                guesses = [
                    (at, known) for at in parts.values() for known in self._known_vectors(case, at)
                ]
                return peaks.tilted(mean, cov, density, guesses[:MOST_GUESSES])

            centre = _split(mean, parts) if _rule is None and not closed else None
            return self._unless_gap(case, moments, (np.zeros(()), mean, cov), centre)

        cases = {**self._cases(ports), " mean": (whole.mean, 1), " cov": (whole.cov, 2)}
        log_mass, mean, cov = over_cases(one, cases)

        def at_the_means() -> Array:
            """Raise if the density is NaN there: the fault is then not the data's."""
            means = {name: port.mean for name, port in unknown.items()}
            return np.minimum(log_mass, self._log_density(**ports | means))

        if _rule is None and not closed:
            return cond((log_mass != -np.inf).any(), lambda: log_mass, at_the_means), mean, cov
        return log_mass, mean, cov

    def _forward(self, **ports: Any) -> Gaussian:
        """Regress the child's moments on its unknown parents, at a few points of their belief."""
        child = self.child or ""
        unknown = {name: port for name, port in ports.items() if isinstance(port, Gaussian)}
        whole, parts, n = stack(list(unknown.values())), _slices(unknown), self.ports[child].size
        if child not in self._port_rules:
            self._require_few(n, child, f"to_{child}")

        def given(case: Case) -> Moments:
            case = case | _split(case.pop(" at", None), parts)
            if child in self._port_rules:
                return Moments(*self._message(child, case)[:2])
            density = _pointwise(lambda x: self._one_density({**case, child: x}))
            return peaks.moments(density, n, self._known_vectors(case, slice(0, n))[:MOST_GUESSES])

        cases = self._cases(ports)
        if not unknown:
            mean, cov, _ = over_cases(given, cases)
            return Gaussian.noise(cov) + mean
        lead = max(np.ndim(whole.mean) - 1, np.ndim(whole.cov) - 2)
        lead = max(lead, *(np.ndim(x) - k for x, k in cases.values()), 0)
        # A linear rule is the same about any point, and a flat belief offers none.
        centre = np.zeros(whole.size) if self.linear else whole.mean
        spread = np.eye(whole.size) if self.linear else whole.cov

        def at(points: Array) -> Moments:
            """Return the child's moments, (count, ...), at some points (..., size, count)."""
            points = np.reshape(points, (1,) * (lead + 2 - points.ndim) + points.shape)
            return over_cases(given, {**cases, " at": (np.moveaxis(points, -1, 0), 1)})

        rule, root = quadrature.points(whole.size, 9), linalg.root(spread)
        means, covs, _ = at(rule.placed(centre, root))
        if self.linear or len(rule.weights) >= 3**whole.size:
            line = sigma_points.regression(rule, centre, spread, np.moveaxis(means, 0, -1))
        else:
            line = sigma_points.fit(lambda x: np.moveaxis(at(x).mean, 0, -1), centre, spread)
        weights = rule.weights.reshape(-1, *(1,) * lead, 1, 1)
        noise = covs[0] if self.linear else (weights * covs).sum(0) + line.error
        return line.along(whole) + Gaussian.noise(noise)

    def _tangent(self, **ports: Any) -> Gaussian:
        """The child's rule at its parents' means, with its mean to first order in them."""
        unknown = {name: port for name, port in ports.items() if isinstance(port, Gaussian)}
        if not unknown:
            return self._forward(**ports)
        child, whole, parts = self.child or "", stack(list(unknown.values())), _slices(unknown)

        def given(at: Array, case: Case) -> Any:
            return self._message(child, case | _split(at, parts))

        kept = recordings(self, tuple((name, at.stop) for name, at in parts.items()))
        line = derivatives.jacobian(lambda *args: given(*args)[0], kept, two_sided=True)

        def one(case: Case) -> tuple[Array, Array, Array]:
            at = case.pop(" at")
            return *line(at, case), given(at, case)[1]

        mean, slope, cov = over_cases(one, {**self._cases(ports), " at": (whole.mean, 1)})
        return (whole - whole.mean).times(slope) + mean + Gaussian.noise(cov)

    def _draw(self, noise: Array, _rule: Any = None, /, **ports: Any) -> Array:
        child = self.child or ""
        real = isinstance(self.ports[child], Affine)
        shape = np.shape(noise)[-1:] if real else ()

        def one(case: Case) -> Array:
            own = case.pop(" noise")
            if _rule is not None:
                rule = self._users("draw", _rule, lambda x: of_shape(x, shape, "A draw"))
                return rule((own,), case, finite)
            message = self._message(child, case)
            if real:
                return message[0] + own @ linalg.root(message[1])
            return discrete.draw_by_normal(message, own)

        found = over_cases(one, {**self._cases(ports), " noise": (noise, int(real))})
        return found if real else found.astype(int)

    # The derived rules. Their types are left open, since a subclass names its own ports.
    log_density: Callable[..., Any] = _log_density
    tilted: Callable[..., Any] = _tilted
    forward: Callable[..., Any] = _forward
    tangent: Callable[..., Any] = _tangent
    draw: Callable[..., Any] = _draw

    def _require_few(self, n: int, about: str, rule: str) -> None:
        if n > adaptive.MOST_COMPONENTS:
            needed = (
                f"for the {n} unknown components of {about}, since quadrature reaches only "
                f"{adaptive.MOST_COMPONENTS}. Pass it just those it needs, as x['name'] or C @ x"
            )
            raise self.lacks(rule, needed=needed)


def _for_any_cases(name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    """Return a rule for one case as the rule that schedules call."""
    signature = inspect.signature(rule)

    @functools.wraps(rule)
    def general(self: Node, *values: Any, **ports: Any) -> Any:
        noise = values[: name == "draw"]
        names = list(signature.parameters)[1 + len(noise) :]
        ports |= zip(names, values[len(noise) :], strict=False)
        return getattr(self, f"_{name}")(*noise, rule, **ports)

    return general


def _pointwise(log_density: Callable[[Array], Array]) -> adaptive.LogDensity:
    def at(points: Array) -> Array:
        logs = each(points.shape[-1], lambda i: log_density(entry(points.T, i)))
        return np.where(np.isnan(logs), -np.inf, logs)  # NaN is outside the support

    return at


def _slices(unknown: Mapping[str, Gaussian]) -> dict[str, slice]:
    return linalg.spans({name: port.size for name, port in unknown.items()})


def _split(vector: Array, parts: Mapping[str, slice]) -> Case:
    return {name: vector[at] for name, at in parts.items()}
